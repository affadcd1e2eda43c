"""Adapters, sleep, reloads, batch invariance and cached recurrent state, under emulation."""

import pytest

from cgcheck.core.overrides import OVERRIDES
from tests.engines import kinds
from tests.faults.planted_faults.catalogue import EXPECTED

GRAPHS = "FULL_DECODE_ONLY"


def test_requests_with_and_without_adapters_share_a_graph_whose_tables_are_followed(start):
    run = start("", "FULL_AND_PIECEWISE", setup="lora", sizes=(4,))
    assert run("wide then narrow").verdict == run("q1s5_q2").verdict == "pass"
    read = {field.name for field in run.evidence.last_step.fields if field.read_by}
    assert any("active_lora_ids" in name for name in read)


def test_graphs_give_right_rows_after_each_kind_of_pause(start):
    run = start("", GRAPHS, setup="sleep", sizes=(4,))
    for scenario in ("a deep sleep between decodes", "a sleep between decodes", "q1s4,reload,q1s7"):
        assert run(scenario).verdict == "pass"
        assert run.evidence.last_step.replayed == ("full",)


@pytest.mark.parametrize(
    ("fault", "spared", "scenario"),
    [
        ("graphs-have-room-for-one-adapter-less", None, "decode 4"),
        ("adapter-ids-in-a-fresh-tensor", None, "q1s5"),
        ("attention-s-output-skips-its-adapter", None, "q1s5"),
        ("waking-makes-new-input-buffers", "q1s5", "a sleep between decodes"),
        ("reload-leaves-graphs-an-old-weight", "a sleep between decodes", "q1s4,reload,q1s7"),
        ("state-stays-behind-in-its-cached-block", "q1s5", "a prefix found later"),
    ],
)
def test_a_fault_of_a_serving_feature_is_found(start, fault, spared, scenario):
    run = start(fault, GRAPHS, setup=EXPECTED[fault].engine.partition("/")[0], sizes=(4,))
    assert not spared or run(spared).verdict == "pass"
    case = run(scenario)
    assert case.verdict == "fail" and EXPECTED[fault].kind in kinds(case)


def test_a_hybrid_model_starts_a_later_request_from_a_cached_state(start):
    run = start("", GRAPHS, setup="mamba-served", sizes=(4,))
    assert run("a prefix found later").verdict == "pass"
    late = [q for step in run.evidence.steps for q in step.step.queries if q.request == 1]
    assert late[0].start == 64


def test_under_batch_invariance_a_change_below_any_tolerance_fails(start):
    run = start("scale-follows-the-batch", "NONE", batch_invariant=True, length=16)
    assert "invariance" in run("q1s5").checks and run.evidence.last_step.against_alone[0].error == 0
    (finding,) = run("q1s5_q1s9").findings
    assert finding.field == "batch invariance" and "when it runs alone" in finding.message
    assert run.evidence.last_step.against_alone[0].error > 1e-5


def test_adapters_in_float32_are_refused_by_name_and_not_blamed_on_the_backend(start):
    case = start("", "NONE", options={"enable_lora": True})("q3")
    assert case.verdict == "error" and "enable_lora needs a `dtype` of 16 bits" in case.reason


def test_steps_under_vllm_s_scheduler_are_audited_and_poisoned(start):
    run = start("padding-rows-advance-a-cached-state", GRAPHS, setup="mamba-served", sizes=(4,))
    assert {"writes", "poison", "bits"} <= set(run("q1s5").checks)
    assert kinds(run("q1s4_q1s7_q1s9_q1s12,q1s5_q1s8_q1s10")) == ["stray-write"]


def test_one_engine_plays_a_decode_in_each_mode(start):
    run = start("cloned-seq-lens", "FULL_AND_PIECEWISE", sizes=(4,))
    for forced, replayed in (("eager", ()), ("piecewise", ("piecewise",))):
        case = run("q1s5_q1s3", forced)
        assert (case.verdict, case.mode, run.evidence.last_step.replayed) == (
            "pass",
            forced,
            replayed,
        )
    assert "moved-pointer" in kinds(run("q1s5_q1s3"))


def test_an_engine_lists_all_that_cgcheck_has_changed(start):
    run = start("", "NONE")
    run("q2")
    changed = run.evidence.facts.overrides
    assert changed["attention_backend"] == "TRITON_ATTN" and changed.keys() <= OVERRIDES.keys()
    assert changed["kernel_config.moe_backend"] == "triton" and "sampler" in changed


@pytest.mark.parametrize(
    "fault",
    ["draft-graphs-sample-with-the-seeds-of-their-capture", "padding-rows-cache-draft-logits"],
)
def test_a_fault_in_a_drafter_s_sampling_is_found(start, fault):
    case = start(fault, GRAPHS, setup="eagle3", sizes=(16,))("drafts 3")
    assert case.verdict == "fail" and EXPECTED[fault].kind in kinds(case)
