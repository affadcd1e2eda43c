"""Drafters that read their target, and what the scheduler does with drafts, under emulation."""

import pytest

from cgcheck.scenarios.long_form import long_form
from tests.engines import SETUPS, kinds, with_known_failures
from tests.faults.planted_faults.catalogue import EXPECTED

GRAPHS = "FULL_DECODE_ONLY"


def passes(run, number):
    """By role, the evidence of that step of the scenario."""
    steps = (step for step in run.evidence.steps if not step.id.context)
    return {step.id.role: step for step in steps if step.id.number == number}


@pytest.mark.parametrize(
    ("setup", "roles"),
    [("eagle3", ["first draft", "later drafts"]), ("dflash", ["parallel drafts"])],
)
def test_each_pass_of_a_drafter_is_checked_and_so_is_its_dummy_run(start, setup, roles):
    run = start("", GRAPHS, setup=setup, sizes=(12,), seats=3)
    case = run("drafts around an idle step")
    assert (case.verdict, case.findings) == ("pass", ())
    assert {"poison", "eager", "solo", "reference"} <= set(case.checks)
    idle, last = passes(run, 2), passes(run, 3)
    assert list(last) == ["target", *roles]
    # From vLLM 0.36 on, an idle step skips the drafts. A first pass still fills the cache.
    assert list(idle) == ["target", *(role for role in roles if role == "first draft")]
    assert all(step.replayed == ("full",) for step in (*idle.values(), *last.values()))
    assert all(last[role].against_eager and last[role].against_solo for role in roles)
    assert last[roles[0]].inspection.poisoned


@pytest.mark.parametrize("setup", ["dspine", "xpress", "assistant"])
def test_a_drafter_with_two_outputs_a_head_of_its_own_or_no_cache_passes(start, setup):
    steps = [{"only": "draft 3 accept 1"}]
    case = start("", GRAPHS, setup=setup, sizes=(8,), seats=2)(long_form("one", {"only": 4}, steps))
    assert (case.verdict, case.findings) == ("pass", ()), case.reason
    assert {"poison", "eager", "solo"} <= set(case.checks)


def test_drafts_are_skipped_and_prompts_padded_as_vllm_s_scheduler_does_it(start):
    run = start("", GRAPHS, setup="eagle3", sizes=(8,), seats=3)
    assert run("skipped drafts").verdict == "pass"
    assert ["later drafts" in passes(run, n) for n in (1, 2, 3, 4)] == [True, False, True, True]
    assert run("placeholder drafts on a cached prompt").verdict == "pass"
    padded = passes(run, 1)
    assert padded["target"].replayed == padded["first draft"].replayed == ("full",)
    assert any(field.read_by for field in padded["first draft"].fields)


def test_each_number_of_drafts_that_a_batch_size_brings_has_its_graph(start):
    run = start("", GRAPHS, setup="eagle", sizes=(8,))
    for scenario, drafted in (("one draft", 1), ("decode 4", 0)):
        assert run(scenario).verdict == "pass"
        last = passes(run, 2)
        assert [step.replayed for step in last.values()] == [("full",)] * 2
        assert bool(last["first draft"].against_solo) == bool(drafted)


def test_the_rows_of_placeholders_are_not_compared_as_m_rope_gives_them_no_positions(start):
    run = start("", GRAPHS, setup="mrope", sizes=(8,))
    assert run("placeholder drafts on a cached prompt").verdict == "pass"
    assert passes(run, 1)["target"].against_solo[1].token == 16


def test_a_recurrent_state_keeps_the_placeholders_of_a_new_prompt(start):
    run = start("", "NONE", setup="lfm-drafts")
    assert kinds(run("placeholder drafts on a new prompt")) == ["reference-mismatch"]
    # The patch only changes vLLM's scheduler, so the patched engine must have asked that.
    case = with_known_failures(run)
    assert case.verdict == "known" and [met.outcome for met in case.bugs] == ["proved"]


def test_drafts_that_reach_past_the_block_table_pass_since_vllm_gives_them_no_slot(start):
    def near_the_end(context):
        return long_form("near", {"only": context}, [{"only": "draft 3 accept 3"}])

    run = start("", "NONE", setup="dflash", seats=1, length=128)
    assert [run(near_the_end(context)).verdict for context in (120, 121)] == ["pass", "pass"]


def test_the_layout_of_a_drafter_s_packed_cache_is_found_too(start):
    packed = {"kv_cache_dtype": "int8_per_token_head"}
    case = start("", "NONE", setup="eagle3", seats=1, length=16, options=packed)("q3")
    assert (case.verdict, case.findings) == ("pass", ())


def test_vllm_s_scheduler_pads_and_drafts_with_steps_in_flight(start):
    run = start("", GRAPHS, setup="eagle3-served", sizes=(8,), seats=2)
    steps = [{"old": "draft 3"}, {"old": "draft 3 accept 0", "new": "prompt 1 pad 3"}]
    assert run(long_form("late", {"old": 5, "new": 0}, steps)).verdict == "pass"
    queries = [query for step in run.evidence.steps for query in step.step.queries]
    assert any(query.placeholders for query in queries)
    assert any(query.rejected and not query.placeholders for query in queries)
    later = [step for step in run.evidence.steps if step.id.role == "later drafts"]
    assert later and all(step.replayed == ("full",) and step.against_eager for step in later)


def test_lengths_that_are_right_only_without_steps_in_flight_are_found(start):
    fault, scenario = "builder-trusts-the-host-s-sequence-lengths", "drafts 3"
    assert start(fault, "NONE", setup="drafts")(scenario).verdict == "pass"
    assert "reference-mismatch" in kinds(start(fault, "NONE", setup="served", drafts=3)(scenario))


def test_a_builder_s_own_buffer_is_harmless_only_if_later_drafts_refill_it(start):
    def drafted(fault):
        return start(fault, GRAPHS, setup="eagle3", sizes=(12,), seats=3)("drafts 3")

    assert drafted("harmless-own-buffer").verdict == "pass"
    assert "output-mismatch" in kinds(drafted("later-drafts-keep-the-builder-s-own-lengths"))


def test_adaptive_verification_puts_uneven_drafts_into_one_decode_graph(start):
    run = start("", GRAPHS, setup="adaptive", sizes=(12,), seats=3)
    assert run("uneven drafts").verdict == "pass"
    uneven = passes(run, 1)["target"]
    assert (uneven.step.uniform, uneven.replayed, uneven.padded_tokens) == (None, ("full",), 8)


def test_a_builder_that_takes_the_host_s_even_lengths_for_true_is_found(start):
    run = start(
        "builder-trusts-the-host-s-query-lengths", GRAPHS, setup="adaptive", sizes=(12,), seats=3
    )
    case = run("uneven drafts")
    assert "reference-mismatch" in kinds(case) and case.findings[0].at.is_scenario_step


@pytest.mark.parametrize(
    ("fault", "scenario", "size"),
    [
        ("drafter-goes-on-from-rejected-drafts", "drafts 3", 12),
        ("graph-keeps-one-inner-hidden-state", "drafts 3", 12),
        ("idle-drafter-keeps-its-slots", "drafts around an idle step", 8),
        ("drafter-scales-over-padding-rows", "drafts around an idle step", 8),
        ("skipped-drafts-skip-the-cache-too", "skipped drafts", 8),
        ("placeholder-drafts-count-as-a-prompt", "placeholder drafts on a cached prompt", 8),
        ("longest-drafts-hide-the-other-graphs", "one draft", 8),
        ("dflash-captures-with-a-copy-of-seq-lens", "drafts 3", 12),
        ("dflash-keeps-the-context-slots-of-padding", "the last of four with drafts leaves", 16),
        ("dspark-s-graphs-put-their-drafts-into-an-old-buffer", "drafts 3", 12),
        ("lilicorr-s-graphs-score-their-candidates-by-old-anchors", "drafts 3", 12),
        ("assistant-attends-to-the-keys-of-rejected-drafts", "drafts 3", 12),
    ],
)
def test_a_fault_that_leaves_the_target_s_rows_right_is_found(start, fault, scenario, size):
    setup = EXPECTED[fault].engine.partition("/")[0]
    run = start(fault, GRAPHS, setup=setup, sizes=(size,), seats=max(3, size // 4))
    case = run(scenario)
    assert case.verdict == "fail" and EXPECTED[fault].kind in kinds(case)
    of_target = (step for step in run.evidence.steps if step.id.role == "target")
    assert max(row.error for step in of_target for row in step.against_reference) < 1e-4


def test_a_drafter_that_a_gpu_would_refuse_on_this_backend_is_no_finding(start):
    looks_ahead = SETUPS["dflash"].drafter
    run = start("", GRAPHS, setup="turboquant-dflash", backend="TURBOQUANT", drafter=looks_ahead)
    case = run("drafts 3")
    assert case.verdict == "error" and "non-causal attention not supported" in case.reason
