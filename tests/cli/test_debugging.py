"""What an author does after a failure, with the installed wheel."""

import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from cgcheck.results.run import read_run
from tests.processes import CGCHECK, CHECKOUT, PYTEST, call, environment, marked

ENGINE = ["--backend", "TRITON_ATTN", "--engine", "llama/FULL_AND_PIECEWISE"]
RUN = [*CGCHECK, "run", *ENGINE, "--batch", "q1s5_q1s20,q1s6_q1s9"]


@pytest.fixture
def installed(site):
    return lambda fault: environment(fault, PYTHONPATH=f"{site}:{CHECKOUT / 'tests/faults'}")


def test_a_breakpoint_gets_the_terminal_and_outlasts_the_hang_timeout(installed, tmp_path):
    commands = "import time; time.sleep(4)\np 'lengths', built.seq_lens.tolist()\ncontinue\n"
    keyboard, terminal = os.openpty()
    os.write(keyboard, commands.encode())
    done = subprocess.run(
        [*RUN, "--debug", "--hang-timeout=3"],
        cwd=tmp_path,
        env=installed("breakpoint-in-the-builder"),
        stdin=terminal,
        capture_output=True,
        text=True,
        timeout=600,
    )
    os.close(keyboard)
    os.close(terminal)
    assert done.returncode == 0 and "('lengths', [6, 9])" in done.stderr, done.stderr


def test_without_debug_a_breakpoint_is_an_error_that_says_so_and_refutes_nothing(
    installed, tmp_path
):
    status, output = call([*RUN, "-s"], tmp_path, installed("breakpoint-in-the-builder"))
    assert status == 3 and "a breakpoint needs `cgcheck run --debug`" in output
    assert "REFUTED" not in output
    assert "cgcheck> step 1 of 2: q1s5_q1s20, run again\n" in output
    assert "\nthe builder is here\n" in output


def test_debug_refuses_several_engines(installed, tmp_path):
    status, output = call([*CGCHECK, "run", "--debug"], tmp_path, installed(""))
    assert status == 4 and "--debug runs one engine" in output


def test_a_dump_has_the_step_under_its_graph_and_eagerly_and_a_known_entry_follows(
    installed, tmp_path
):
    env = installed("second-layer-s-graph-has-another-scale")
    status, output = call([*RUN, "--dump", "tensors"], tmp_path, env)
    (case,) = read_run(tmp_path / "results/latest").cases
    assert status == 1 and f"Log: {case.log}\nDump: {case.dump}\n" in output
    assert "cgcheck> step 2 of 2" in (tmp_path / case.log).read_text()
    assert "First wrong layer: model.layers.1." in output
    tensors = safetensors.torch.load_file(case.dump)
    assert tensors["metadata/model.layers.0.self_attn.attn/seq_lens"].tolist() == [5, 20]
    assert tensors["inputs/positions"].tolist() == [4, 19]
    equal = [
        torch.equal(*(tensors[f"{run}/model.layers.{n}"] for run in ("graph", "eager")))
        for n in (0, 1)
    ]
    assert equal == [True, False]
    torch.testing.assert_close(tensors["eager/output"], tensors["truth/output"], rtol=0, atol=1e-3)
    (tmp_path / "known.toml").write_text(call([*CGCHECK, "known", "results/latest"], tmp_path)[1])
    status, output = call([*RUN, "--known-failures", "known.toml"], tmp_path, env)
    assert status == 0 and "1 known" in output


SUITE = """
import psutil, pytest, cgcheck
from cgcheck import checker

def engines():
    return {p.pid for p in psutil.Process().children(recursive=True)}

def test_findings(checker):
    result = checker.check("triton_attn", "3q1s5")
    with pytest.raises(AssertionError) as failed:
        assert result.passed, result
    assert all(line in str(failed.value) for line in repr(result).splitlines())
    assert not result and result.kinds[0] == "moved-pointer" and result.padded
    assert result.findings[0].field.startswith("seq_lens of") and "seq_lens" in repr(result)

def test_shared_engine_and_the_long_form(checker):
    before = engines()
    steps = [{"new": "prompt 3", "old": "decode"}]
    result = checker.check("TRITON_ATTN", steps, requests={"old": 4, "new": 0})
    assert result.passed and result.mode == "piecewise" and engines() == before

def test_arguments_and_bad_ones(checker):
    assert checker.check("TRITON_ATTN", "q1s40", graphs="none", engine_args={"block_size": 32})
    eager = checker.check("TRITON_ATTN", "q1s40", engine_args={"graphs": "NONE", "block_size": 32})
    assert eager and eager.mode == "eager"
    for backend, steps, more in [
        ("TRITON", "q1", {}), ("TRITON_ATTN", "1x", {}), ("TRITON_ATTN", [3], {}),
        ("TRITON_ATTN", "q1", {"setup": "lama"}), ("TRITON_ATTN", "q1", {"graphs": "ALL"}),
        ("TRITON_ATTN", "999q1", {}), ("TRITON_ATTN", "q1", {"engine_args": {"model": "x"}}),
    ]:
        with pytest.raises(cgcheck.BadInput):
            checker.check(backend, steps, **more)
"""


def test_the_fixture_gives_findings_shares_its_engines_and_leaves_none(installed, tmp_path):
    (tmp_path / "test_mine.py").write_text(SUITE)
    status, output = call(PYTEST, tmp_path, env := installed("cloned-seq-lens"))
    assert status == 0 and "3 passed" in output, output
    assert not marked(env)


def test_importing_the_api_loads_neither_torch_nor_vllm(installed, site, tmp_path):
    code = "import sys, cgcheck; print(cgcheck.__file__, {'torch', 'vllm'} & set(sys.modules))"
    _, output = call([sys.executable, "-c", code], tmp_path, installed(""))
    assert output == f"{site}/cgcheck/__init__.py set()\n"
