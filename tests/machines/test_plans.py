"""The matrix on GPUs that are only described, through vLLM's own CUDA platform. No engine runs."""

import functools
import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cgcheck.planning.matrix import read_matrix
from cgcheck.results.run import read_run
from tests.processes import CGCHECK, CHECKOUT, call, environment

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="it builds a driver's stand-in")
MACHINES = pytest.mark.parametrize("name", ["A100", "L4", "RTX 5090", "B200", "H200 MIG"])
NO_DEVICE = 100


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """vLLM's libraries link to the driver, so they get one that has no device."""
    folder = tmp_path_factory.mktemp("driver")
    libraries = Path(importlib.util.find_spec("vllm").origin).parent.rglob("*.so")
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    names = set(re.findall(r"\bcu[A-Z]\w+", symbols))
    source = "".join(f"int {name}() {{ return {NO_DEVICE}; }}\n" for name in names)
    build = ["gcc", "-shared", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)

    def variables(name, **more):
        env = environment(DESCRIBED_MACHINE=name, LD_LIBRARY_PATH=str(folder), **more)
        del env["CUDA_VISIBLE_DEVICES"]
        paths = f"{CHECKOUT / 'tests/machines/site'}:{env['PYTHONPATH']}"
        env["FLASHINFER_NO_DOWNLOAD"] = "1"
        # Nothing listens there.
        return env | {"PYTHONPATH": paths, "FLASHINFER_CUBINS_REPOSITORY": "http://127.0.0.1:1"}

    return variables


@pytest.fixture(scope="module")
def planned(described, tmp_path_factory):
    @functools.cache
    def plan(name, *options, cubins="1"):
        folder = tmp_path_factory.mktemp("plan")
        env = described(name, VLLM_HAS_FLASHINFER_CUBIN=cubins)
        status, output = call([sys.executable, "-m", "tests.machines.plan", *options], folder, env)
        assert status == 0, output
        return folder

    return plan


def engines(run, verdict):
    return {case.engine.rpartition("/")[0] for case in run.cases if case.verdict == verdict}


@MACHINES
def test_both_profiles_plan_without_an_error(planned, name):
    for profile in ("gate", "nightly"):
        run = read_run(planned(name) / profile)
        assert not run.incomplete
        assert {"TRITON_ATTN/llama", "FLASH_ATTN/window"} <= engines(run, "pass")


@MACHINES
def test_a_setup_bears_the_name_of_the_kernel_that_it_runs(planned, name):
    passing = engines(read_run(planned(name) / "gate"), "pass")
    own = {"RTX 5090": {"xqa"}, "H200 MIG": {"xqa"}, "B200": {"trtllm-gen"}}.get(name, set())
    assert {s for s in ("xqa", "trtllm-gen") if f"FLASHINFER/{s}" in passing} == own
    assert ("TRITON_ATTN/fused-quant" in passing) == (name != "A100")


@MACHINES
def test_a_backend_that_needs_flash_attention_3_or_4_is_not_planned_with_2(planned, name):
    passing = engines(read_run(planned(name) / "gate"), "pass")
    assert ("FLASH_ATTN_DIFFKV/diffkv" in passing) == (name in ("H200 MIG", "B200"))
    assert "TRITON_ATTN_DIFFKV/diffkv" in passing


@MACHINES
def test_a_first_report_and_baseline_work_beside_those_of_a_hopper(
    planned, name, cgcheck, tmp_path
):
    run, baselines = planned(name) / "gate", f"--baselines={tmp_path / 'baselines'}"
    shutil.copytree(CHECKOUT / "results/baselines", tmp_path / "baselines")
    status, output = cgcheck("report", run, baselines)
    assert status == 0 and ("not on this GPU" in output) == (name != "H200 MIG"), output
    assert cgcheck("baseline", run, baselines)[0] == 0
    status, output = cgcheck("report", run, baselines)
    assert status == 0 and "No change" in output


def test_a_hopper_without_cubins_says_how_to_get_its_xqa_setups(planned):
    run = read_run(planned("H200 MIG", cubins="0") / "nightly")
    assert any("xqa" in line and "vllm download-kernels" in line for line in run.not_checked)


def test_a_backend_that_turns_fp8_down_on_an_a100_is_unsupported(described, tmp_path):
    script = """
from cgcheck.engine.exceptions import raised
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
try:
    TritonAttentionImpl(8, 128, 1.0, 2, None, None, "fp8")
except ValueError as error:
    print(raised(error))
"""
    _, output = call([sys.executable, "-c", script], tmp_path, described("A100"))
    assert "kind='refusal'" in output and "SM89" in output, output


@pytest.mark.parametrize(
    ("backend", "status", "words"),
    [
        ("FLASHINFER", 0, "1 test collected"),
        ("TRITON_MLA", 4, "Engines with cases: TRITON_MLA/"),
    ],
)
def test_a_failure_s_command_is_planned_as_the_whole_survey_would_have_it(
    described, tmp_path, backend, status, words
):
    options = f"--backend={backend}", "--engine=wrappers/NONE", "--batch=q1s5", "--collect-only"
    ended, output = call([*CGCHECK, "run", *options], tmp_path, described("L4"))
    assert ended == status and words in output


def test_a_skeleton_takes_layers_that_reserve_a_workspace_and_share_out_a_weight(
    described, tmp_path
):
    script = """
from pathlib import Path
from unittest import mock
mock.patch("torch.accelerator.current_device_index", return_value=0).start()
mock.patch("vllm.utils.platform_utils.num_compute_units", return_value=132).start()
from cgcheck.engine.models.skeleton import Serving, Skeleton
print("sparse:", Skeleton(Path.cwd(), Serving("bfloat16", "fp8", Path.cwd())).sparse)
"""
    sparse = next(row.setup for row in read_matrix(False).entries if row.setup.name == "sparse")
    config = sparse.model | {"architectures": ["DeepseekV32ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    _, output = call([sys.executable, "-c", script], tmp_path, described("H200 MIG"))
    assert "sparse: True" in output, output


def test_a_model_that_refuses_vllm_s_first_choice_runs_on_the_backend_that_is_named(planned):
    folder = planned("H200 MIG", "--model=Step1ForCausalLM", "--backend=triton_attn")
    gate = read_run(folder / "gate")
    assert {case.backend for case in gate.cases if case.verdict == "pass"} == {"TRITON_ATTN"}


def test_ranks_that_would_share_an_exclusive_gpu_are_left_out_with_the_reason(planned):
    gate = read_run(planned("exclusive H100", "--backend=TRITON_ATTN") / "gate")
    assert "TRITON_ATTN/llama" in engines(gate, "pass")
    assert not any("tp2" in case.id or "dp2" in case.id for case in gate.cases)
    assert any("tp2" in line and "EXCLUSIVE_PROCESS" in line for line in gate.not_checked)
