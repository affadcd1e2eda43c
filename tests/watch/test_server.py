"""`cgcheck watch` around a real `vllm serve`, emulated, with a client on loopback."""

import contextlib
import json
import os
import signal
import sys
import time

import pytest
import torch
import transformers
from msgspec.structs import replace

from benchmarks.server import serving
from cgcheck.core.limits import Limits
from cgcheck.engine.models.folders import model_folder
from cgcheck.results.run import read_run
from cgcheck.scenarios.file import read_scenarios
from tests.engines import SETUPS
from tests.processes import CGCHECK, call, environment
from tests.serve_lines import line_of

VLLM = (sys.executable, "-m", "cgcheck.engine.emulated_server")
PROMPTS = [[417] * 3, [417] * 14, [417] * 2]


@contextlib.contextmanager
def server(folder, fault="", watched=True, graphs="FULL_DECODE_ONLY", start="fork", options=()):
    compilation = {
        "mode": 0,
        "cudagraph_mode": graphs,
        "cudagraph_capture_sizes": [2, 4],
        "custom_ops": ["none"],
    }
    arguments = [
        *(str(model_folder(SETUPS["llama"].model)), "--dtype=float32", "--max-model-len=256"),
        *("--max-num-seqs=4", "--max-num-batched-tokens=256", f"--kv-cache-memory-bytes={1 << 21}"),
        *(
            "--compilation-config",
            json.dumps(compilation),
            "--kernel-config.enable_jit_warmup=false",
        ),
    ]
    variables = environment(fault, VLLM_WORKER_MULTIPROC_METHOD=start)
    with serving(arguments, folder, watched, variables, VLLM, options) as started:
        started.wait_until_ready()
        yield started


def printed(folder):
    lines = (folder / "server.log").read_text().splitlines()
    return [line.partition("cgcheck watch: ")[2] for line in lines if "cgcheck watch: " in line]


def findings(folder):
    return [finding for case in read_run(folder).cases for finding in case.findings]


def test_a_healthy_server_gives_the_same_tokens_and_its_steps_become_a_scenario(tmp_path):
    with server(tmp_path, graphs="FULL_AND_PIECEWISE") as watched:
        tokens = [watched.complete([prompt], 3) for prompt in PROMPTS]
    with server(tmp_path / "plain", watched=False, graphs="FULL_AND_PIECEWISE") as plain:
        assert tokens == [plain.complete([prompt], 3) for prompt in PROMPTS]
    # Their statuses can differ: vLLM's shutdown raises if it finds its forked engine a zombie.
    assert printed(tmp_path)[-2].startswith("0 findings") and not printed(tmp_path / "plain")
    run = read_run(tmp_path)
    steps = {
        mode: sum(c.steps for c in run.cases if c.mode == mode) for mode in ("piecewise", "full")
    }
    assert (steps, findings(tmp_path), run.incomplete) == ({"piecewise": 2, "full": 6}, [], "")
    (scenario,) = read_scenarios(tmp_path / "steps.toml")
    assert scenario.text == "q3,q1s4,q1s5,q14,q1s15,q1s16,q2,q1s3,q1s4"
    assert call([*CGCHECK, "report", tmp_path], tmp_path)[0] == 0


def test_a_moved_tensor_is_printed_once_and_its_result_survives_a_kill(tmp_path):
    with server(tmp_path, "cloned-seq-lens", start="spawn") as watched:
        watched.complete(PROMPTS, 4)
        os.killpg(watched.process.pid, signal.SIGKILL)
    (line,) = [line for line in printed(tmp_path) if "moved-pointer" in line]
    assert "seq_lens of model.layers.0" in line and line.startswith("step 0 "), (
        "the warm-up meets it"
    )
    status, output = call([*CGCHECK, "report", tmp_path], tmp_path)
    assert status == 1 and "moved-pointer: seq_lens" in output


@pytest.mark.parametrize(
    ("faults", "kinds"),
    [
        (
            "repacked-block-table+workspace-grows-after-capture+graph-gives-nan",
            {"changed-layout", "dangling-pointer", "non-finite"},
        ),
        ("graphs-never-dispatched", {"wrong-mode"}),
    ],
)
def test_faults_are_named_and_fail_the_command(tmp_path, faults, kinds):
    def found():
        return {finding.kind for finding in findings(tmp_path)}

    with server(tmp_path, faults) as watched:
        watched.complete([[417] * 201], 2)
        deadline = time.monotonic() + 60
        while not kinds <= found() and time.monotonic() < deadline:
            watched.complete(PROMPTS[:2], 2)
    assert (found(), watched.process.returncode) == (kinds, 1)
    first, last = read_scenarios(tmp_path / "steps.toml")
    assert (first.name, first.steps[0].text, last.name) == (
        "the first finding",
        "q201",
        "the last steps",
    )


def test_an_error_of_its_own_turns_it_off_and_the_server_goes_on(tmp_path):
    with server(tmp_path, "metadata-that-cannot-be-walked") as watched:
        assert len(watched.complete(PROMPTS[:1], 3)[0]) == 3
    assert "turned itself off" in printed(tmp_path)[0]
    assert "turned itself off: ZeroDivisionError" in read_run(tmp_path).incomplete


def test_reruns_of_one_step_in_two_show_a_wrong_graph(tmp_path):
    with server(tmp_path, "frozen-host-value", options=["--outputs=2"]) as watched:
        watched.complete([[417, 9, 33, 80, 5]], 6)
    (finding,) = findings(tmp_path)
    assert (finding.kind, finding.layer) == ("output-mismatch", "model.layers.0")
    assert watched.process.returncode == 1
    assert "2 reruns, skipped as a fault had been found" in " ".join(printed(tmp_path))


def test_reruns_leave_a_recurrent_state_and_the_tokens_of_all_ranks_as_they_were(tmp_path):
    setup = replace(SETUPS["mamba"], limits=Limits(2, 32, 32, capture_sizes=(2,)))
    line = line_of(setup, None, "FULL_DECODE_ONLY", emulated=True).changed(tensor_parallel_size=2)
    variables, tokens = environment(VLLM_WORKER_MULTIPROC_METHOD="fork", **line.variables), []
    for folder, watched in ((tmp_path, True), (tmp_path / "plain", False)):
        with serving(line.words[2:], folder, watched, variables, VLLM, ["--outputs=2"]) as started:
            started.wait_until_ready()
            tokens.append(started.complete([[417, 9, 33]], 7))
    assert tokens[0] == tokens[1] and not findings(tmp_path)
    assert [(c.steps, c.reruns) for c in read_run(tmp_path).cases if c.reruns] == [(6, 3)] * 2


def test_a_pooling_model_is_watched_and_its_known_bug_is_named(tmp_path):
    shape = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=8, num_hidden_layers=1, num_labels=1, **shape)
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(model := tmp_path / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(model)
    (script := tmp_path / "score.py").write_text(
        "from cgcheck.engine.entry import emulate_plain_vllm; emulate_plain_vllm(); import vllm\n"
        "graphs = {'mode': 0, 'cudagraph_capture_sizes': [8], 'custom_ops': ['none']}\n"
        "vllm.LLM('bert', dtype='float32', max_model_len=16, compilation_config=graphs,"
        "kernel_config={'enable_jit_warmup': False}).score('a b', 'c')"
    )
    watch = [*CGCHECK, "watch", "--results=out", "--outputs", "--", sys.executable, script]
    status, output = call(watch, tmp_path, environment())
    assert status == 1 and "the known bug bert-token-types" in output, output
    assert [finding.kind for finding in findings(tmp_path / "out")] == ["output-mismatch"]
