"""`cgcheck diagnose --real` as a user runs it, on emulated servers."""

import json
import shlex

import pytest
from msgspec.structs import replace

from cgcheck.results.run import read_run
from cgcheck.scenarios.file import read_scenarios
from tests.diagnose.real_runs import (
    LIMITS,
    REAL,
    command,
    command_of,
    first_verdict,
    first_verdict_of,
)
from tests.engines import SETUPS
from tests.processes import CGCHECK, call, environment
from tests.serve_lines import pooling_line


def test_a_healthy_hybrid_passes_and_each_of_its_graphs_is_replayed_both_ways(tmp_path):
    (tmp_path / "serve.yaml").write_text("uds: /no/socket\nssl-keyfile: key\nssl-certfile: cert\n")
    network = {"api_key": "hunter2-of-mine", "port": 1, "config": "serve.yaml"}
    words, variables = command("mamba", "FULL_AND_PIECEWISE", **network)
    status, output = call(words, tmp_path, variables)
    assert status == 0 and output.count("1 of 1 replayed, padded and unpadded") == 2, output
    assert "compared with a request alone" in " ".join(output.split())
    graphed = [case for case in read_run(tmp_path / "out").cases if case.mode != "eager"]
    assert all(case.reruns == case.steps > 0 and "bits" in case.checks for case in graphed)
    files = [file.read_text() for file in (tmp_path / "out").rglob("*.*")]
    assert not any("hunter2" in text for text in (output, *files))


def test_a_wrong_graph_is_traced_to_its_layer_and_another_line_passes(tmp_path):
    words, variables = command("llama", "FULL_AND_PIECEWISE", "frozen-host-value")
    status, output = call(words, tmp_path, variables)
    assert status == 1 and "First wrong layer: model.layers.0." in output, output
    assert "The CUDA graph is at fault." in output
    passing = shlex.split(output.partition("This line passes:\n")[2].splitlines()[0])
    assert json.loads(passing[-1])["cudagraph_mode"] == "PIECEWISE"
    (scenario,) = read_scenarios(tmp_path / "out/failing.toml")
    assert scenario.steps[-1].kind == "decode"
    assert call([*CGCHECK, "report", "out"], tmp_path)[0] == 1


@pytest.mark.parametrize(
    ("setup", "fault"),
    [
        ("llama", "newest-key-dropped"),
        ("drafts", "rejected-drafts-kept"),
        ("llama", "cached-blocks-misplaced"),
    ],
)
def test_what_is_wrong_without_a_graph_too_shows_against_the_request_alone(tmp_path, setup, fault):
    findings, output = first_verdict(tmp_path, setup, "FULL", fault)
    assert [(each.kind, each.check) for each in findings] == [("reference-mismatch", "solo")]
    assert "Neither the graph nor torch.compile is at fault" in output


def test_a_connector_is_made_to_load_a_prefix(tmp_path):
    fault, small = "connector-loads-all-blocks-into-the-first", {"kv_cache_memory_bytes": 1 << 19}
    findings, _ = first_verdict(tmp_path, "connector", "FULL", fault, max_model_len=48, **small)
    assert [each.check for each in findings] == ["solo"]


def test_a_pooled_prompt_is_made_to_come_in_chunks(tmp_path):
    setup = replace(SETUPS["pooling"], limits=replace(LIMITS, max_num_batched_tokens=24))
    line = pooling_line(setup, tmp_path / "tokenizer", "PIECEWISE", emulated=True)
    findings, _ = first_verdict_of(tmp_path, *command_of(line, "pooled-chunks-start-over"))
    assert [each.check for each in findings] == ["solo"]


def test_wrong_compiled_code_is_not_blamed_on_the_graph(tmp_path):
    findings, output = first_verdict(tmp_path, "compiled", "FULL", "compiled-code-is-off")
    assert {each.field for each in findings} == {"torch.compile"}
    assert "torch.compile is at fault, and not the graph" in output


@pytest.mark.parametrize(
    ("setup", "said"), [("eagle3-served", "its logit is lower"), ("dspark", "does not flip it")]
)
def test_a_drafter_s_wrong_graph_is_told_from_its_target_s(tmp_path, setup, said):
    fault = "drafter-s-graphs-attend-wrongly"
    findings, output = first_verdict(tmp_path, setup, "FULL_DECODE_ONLY", fault)
    assert {each.kind for each in findings} == {"output-mismatch"} and said in output
    assert "target" not in {each.at.role for each in findings}


@pytest.mark.parametrize(
    ("setup", "fault", "name"),
    [
        (
            "multi-mtp",
            "mtp-graphs-save-their-last-inputs-in-an-old-buffer",
            "cached_target_hidden_states",
        ),
        ("lilicorr", "lilicorr-s-graphs-score-their-candidates-by-old-anchors", "anchor_hidden"),
    ],
)
def test_a_drafter_s_own_tensor_that_has_moved_is_named(tmp_path, setup, fault, name):
    """LiLiCorr's replays come without metadata, since its graph builds that itself."""
    _, output = first_verdict(tmp_path, setup, "FULL_DECODE_ONLY", fault)
    assert f"moved-pointer: {name} of the drafter" in output


def test_a_backend_that_cannot_be_emulated_is_not_called_faulty(tmp_path):
    words, variables = command("llama", "FULL", attention_backend="FLEX_ATTENTION")
    status, output = call(words, tmp_path, variables)
    assert status == 3 and "FLEX_ATTENTION cannot be emulated" in output, output


def test_a_capture_that_fails_is_a_finding(tmp_path):
    findings, _ = first_verdict(tmp_path, "llama", "FULL", "sync-in-forward")
    assert [each.kind for each in findings] == ["capture-failed"]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("capture-batch-has-no-blocks", "capture-failed"), ("segfault-after-some-steps", "crash")],
)
def test_a_worker_that_dies_of_a_signal_is_a_finding_with_its_stack(tmp_path, fault, kind):
    (finding,), output = first_verdict(tmp_path, "llama", "FULL", fault)
    assert finding.kind == kind and "Segmentation fault" in finding.message
    assert 'File "' in finding.log and finding.message in output


def test_an_idle_rank_that_writes_over_a_cached_prefix_is_found(tmp_path):
    findings, _ = first_verdict(tmp_path, "dp2", "FULL_AND_PIECEWISE", "idle-rank-writes-the-cache")
    assert {(each.kind, each.ranks) for each in findings} == {("reference-mismatch", (1,))}


def test_each_stage_of_a_pipeline_reruns_its_own_steps(tmp_path):
    words, variables = command("llama", "FULL", pipeline_parallel_size=2)
    status, output = call(words, tmp_path, variables)
    assert status == 0, output
    rerun = {case.engine for case in read_run(tmp_path / "out").cases if case.reruns}
    assert rerun == {f"TRITON_ATTN/real+rank{rank}/FULL" for rank in (0, 1)}


@pytest.mark.parametrize(
    ("options", "flags", "status", "said"),
    [
        (["--emulate"], ["--headless"], 4, "cannot send requests to a server with --headless"),
        (["--emulate"], ["--no-such-flag"], 4, "unrecognized arguments: --no-such-flag"),
        (["--emulate"], [], 3, "No verdict: the server ended with status 1 before it was ready"),
        (["--emulate", "--batch=q3"], [], 4, "are for a twin"),
        (["--emulate", "--steps=-1"], [], 4, "--steps must be"),
        ([], [], 3, "no NVIDIA GPU is visible"),
    ],
)
def test_a_line_that_cannot_be_served_names_its_cause(tmp_path, options, flags, status, said):
    variables = environment(CUDA_VISIBLE_DEVICES="")
    ended, output = call([*REAL, *options, "--", "vllm", "serve", ".", *flags], tmp_path, variables)
    assert ended == status and said in output, output
