"""Drafts, recurrent state, windows and the rest: healthy and with a fault, under emulation."""

import pytest
from msgspec.structs import replace

from cgcheck.core.step import Query, Step
from cgcheck.scenarios.scenario import Scenario, Share
from tests.engines import SCENARIOS, kinds

DEFAULT = "FULL_AND_PIECEWISE"


def modes(run):
    return [step.dispatched for step in run.evidence.steps]


def test_drafts_replay_a_padded_graph_and_a_prompt_of_their_length_does_not(start):
    run = start("", DEFAULT, setup="drafts", sizes=(16,))
    case = run("drafts after a prompt of their length")
    assert (case.verdict, case.batch, case.padded) == ("pass", "speculative", True)
    assert modes(run)[1:] == ["full", "piecewise", "full"]
    assert run("drafts on a shared prefix").verdict == "pass"
    assert run.evidence.steps[1].step.text == "q2s18"


def test_a_graph_that_is_right_for_one_token_a_request_fails_with_drafts(start):
    run = start("graphs-take-one-token-a-request", "FULL_DECODE_ONLY", setup="drafts", sizes=(16,))
    assert kinds(run("drafts 3")) == ["output-mismatch", "reference-mismatch"]


def test_misplaced_blocks_of_a_shared_prefix_are_found(start):
    run = start("cached-blocks-misplaced", "NONE", setup="drafts")
    found = kinds(run("drafts on a shared prefix"))
    assert (found[0], found[-1]) == ("stray-write", "reference-mismatch")


def test_the_drafter_s_graphs_are_checked_beside_the_model_s(start):
    run = start("drafter-clones-seq-lens", "FULL_DECODE_ONLY", setup="drafter", sizes=(12, 16))
    case = run("drafts 3")
    assert kinds(case)[:2] == ["moved-pointer", "output-mismatch"]
    assert case.findings[0].field.startswith("seq_lens of draft_model")
    assert all("the drafter's" in finding.step for finding in case.findings)
    last = run.evidence.steps[-3:]
    assert [step.id.role for step in last] == ["target", "first draft", "later drafts"]
    assert all(s.replayed == ("full",) and s.against_eager and s.against_reference for s in last)


def test_a_drafter_s_graphs_beyond_the_largest_captured_size_are_no_wrong_mode(start):
    run = start("", "FULL", setup="drafter", sizes=(4,), seats=5)
    assert run("5q1,q1s2").verdict == "pass"
    assert modes(run) == ["eager", "eager", "full", "full", "full", "full"]


def test_a_window_that_the_graph_has_lost_shows_only_beyond_the_window(start):
    run = start("window-lost-in-capture", "FULL_DECODE_ONLY", setup="window", sizes=(4,))
    assert run("q1s5_q1s9").verdict == "pass"
    assert kinds(run("decode 3")) == ["output-mismatch", "reference-mismatch"]


@pytest.mark.parametrize("setup", ["mamba", "lfm"])
def test_a_padding_row_that_changes_a_waiting_request_s_state_is_found(start, setup):
    run = start("stale-padding-states", "FULL_DECODE_ONLY", setup=setup, sizes=(4,))
    assert run("4q1s3").verdict == "pass"
    case = run("narrow then wide")
    assert kinds(case)[0] == "stray-write" and "output-mismatch" in kinds(case)


def test_the_known_bug_of_recurrent_drafts_shows_at_its_trigger_and_only_in_vllm_s_order(start):
    run = start("", "FULL_DECODE_ONLY", setup="lfm-drafts", sizes=(4,))
    scenario = SCENARIOS["drafts end beside a short prompt"]
    [finding] = [finding for finding in run(scenario).findings if not finding.hazard]
    assert (finding.kind, finding.at.number, finding.requests) == ("reference-mismatch", 2, (0,))

    first, (decode, prompt), last = (step.queries for step in scenario.steps)
    arrival_first = Query(prompt.request, 0, 1, decode=False), decode
    steps = tuple(map(Step, (first, arrival_first, last)))
    assert run(replace(scenario, steps=steps)).verdict == "pass"


def test_vllm_s_own_scheduler_mixes_arrivals_with_decodes_and_its_steps_are_checked(start):
    run = start("cloned-seq-lens", DEFAULT, setup="served", sizes=(4, 16))
    case = run("join and leave")
    assert [step.step.kind for step in run.evidence.steps][:3] == ["prefill", "mixed", "decode"]
    assert kinds(case)[:2] == ["moved-pointer", "output-mismatch"]
    assert {finding.step.partition(" of ")[0] for finding in case.findings} == {"step 3"}


def test_a_compiled_model_replays_piecewise_graphs(start):
    run = start("", "PIECEWISE", setup="compiled", sizes=(16,))
    assert run("mixed 11").verdict == "pass" and modes(run)[-1] == "piecewise"


def test_a_window_s_blocks_are_shared_from_the_middle_of_a_prompt(start):
    options = {"enable_prefix_caching": True, "block_size": 16}
    run = start("", "NONE", setup="window", options=options)
    first, late = Query(0, 70, 1, decode=True), Query(1, 32, 3, decode=False)
    scenario = Scenario("shared", (Step((first, late)),), shares=(Share(1, 0, 32),))
    assert run(scenario).verdict == "pass"
