"""Planted faults in real vLLM, through the emulated engine."""

import pytest

from cgcheck.core.finding import CHECKS
from cgcheck.results.engine_records import engine_record
from tests.engines import kinds

DECODES = "q1s5_q1s20_q1s9"
UNLUCKY = "q1s13"


def test_healthy_vllm_passes_and_each_step_runs_in_its_own_mode(start):
    run = start("", "FULL_AND_PIECEWISE")
    case = run("q1s6_q2,q9_q1s7,idle,q1s3_q1s10_q1s8")
    assert (case.verdict, case.padded, case.findings) == ("pass", True, ())
    assert set(CHECKS) - set(case.checks) == {"solo", "invariance"}
    modes = [step.dispatched for step in run.evidence.steps[1:]]
    assert modes == ["piecewise", "eager", "full", "full"]
    read = {field.name for field in run.evidence.steps[-1].fields if field.read_by}
    assert {"seq_lens", "block_table", "query_start_loc", "forward_slot_mapping"} <= read
    assert run("q1s4_q1s2").padded is False


def test_a_cloned_seq_lens_fails_full_mode_and_passes_piecewise(start):
    case = start("cloned-seq-lens", "FULL_AND_PIECEWISE")(DECODES)
    assert kinds(case) == ["moved-pointer", "output-mismatch", "reference-mismatch"]
    assert case.findings[0].field.startswith("seq_lens of ")
    assert start("cloned-seq-lens", "PIECEWISE")(DECODES).verdict == "pass"


@pytest.mark.parametrize(
    ("fault", "graphs", "expected"),
    [
        ("repacked-block-table", "FULL", ["changed-layout", "padding-leak"]),
        ("newest-key-dropped", "FULL", ["reference-mismatch"]),
        ("scale-off-by-a-tenth", "NONE", ["reference-mismatch"]),
        ("graphs-never-dispatched", "FULL", ["wrong-mode"]),
    ],
)
def test_a_planted_fault_is_found_as_its_kind(start, fault, graphs, expected):
    case = start(fault, graphs)(DECODES)
    assert case.verdict == "fail" and kinds(case)[:2] == expected


def test_a_moving_tensor_that_no_graph_reads_is_logged_and_passes(start):
    run = start("harmless-unread-tensor", "FULL")
    assert run(DECODES).verdict == "pass"
    (moving,) = engine_record("", run.evidence).moving
    assert moving.startswith("spare of ")


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("segfault-on-one-batch", "crash", "SIGSEGV"),
        ("exception-on-one-batch", "crash", "IndexError"),
        ("endless-wait-on-one-batch", "hang", "no progress"),
    ],
)
def test_a_dead_engine_costs_one_case(start, fault, kind, cause):
    run = start(fault, "NONE", patience=20)
    (finding,) = run(UNLUCKY).findings
    assert (finding.kind, finding.step) == (kind, f"step 1 of 1: {UNLUCKY}")
    assert cause in finding.message and "planted_faults" in finding.log
    assert run(DECODES).verdict == "pass"


@pytest.mark.parametrize("compiler", ["slow-compilation-on-one-batch", "nvcc-on-one-batch"])
def test_an_engine_that_compiles_beyond_the_timeout_is_not_taken_for_hung(start, compiler):
    assert start(compiler, "NONE", patience=15)(UNLUCKY).verdict == "pass"


def test_an_engine_keeps_no_file_of_vllm_s_in_the_temporary_folder(start, launcher):
    _, choice = launcher
    assert start("", "NONE")(DECODES).verdict == "pass"
    assert not list(choice.parent.glob("vllm*"))


def test_an_eager_repeat_that_replays_a_graph_is_no_eager_comparison(start):
    case = start("eager-repeat-replays-a-graph", "FULL_DECODE_ONLY", sizes=(4,))(DECODES)
    assert kinds(case) == ["wrong-mode"] and "eager" not in case.checks
    assert "the eager repeat replayed a full graph" in case.findings[0].message


def test_a_backend_that_is_swapped_for_another_fails_though_its_rows_are_right(start):
    (finding,) = start("backend-silently-swapped", "NONE", backend="FLEX_ATTENTION")("q2").findings
    assert finding.kind == "wrong-backend"
    assert "runs TRITON_ATTN, and FLEX_ATTENTION was asked for" in finding.message


def test_so_does_one_layer_with_another_implementation_and_a_wrapper_does_not(start):
    (finding,) = start("one-layer-has-another-implementation", "NONE")("q2").findings
    assert finding.message.startswith("model.layers.1.self_attn.attn runs ")
    assert start("backend-wrapped-in-a-subclass", "NONE")("q2").verdict == "pass"


def test_a_forward_that_refuses_a_graph_s_padding_passes_and_the_case_has_the_exception(start):
    run = start("forward-refuses-padded-metadata", "FULL_DECODE_ONLY")
    padded, exact = run("3q1s9"), run("4q1s9")
    assert padded.verdict == exact.verdict == "pass"
    assert set(exact.checks) - set(padded.checks) == {"poison", "bits"}
    assert "ValueError: rows must match the planned query shape" in padded.waived["poison"]
