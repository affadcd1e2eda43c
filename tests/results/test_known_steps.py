"""Known failures that say which steps set their bug off."""

import pytest
from harness.results.known import affected, excuses, for_exploring, matches
from msgspec.structs import replace

from harness.core.evidence import Evidence, RowError
from harness.core.finding import Finding
from harness.core.known import KnownFailure, StepFilter
from harness.core.step import Query, Step, StepId
from harness.planning.cases import PlannedCase
from harness.results.verdict import decide
from harness.scenarios.scenario import Scenario
from tests.samples import FACTS, engine, step

ACCEPTS = Query(0, 0, 3, decode=True, rejected=1)
REJECTS = Query(0, 0, 3, decode=True, rejected=2)
PLAIN = Query(0, 0, 1, decode=True)
OTHER_PLAIN = Query(1, 4, 1, decode=True)
PROMPT = Query(1, 0, 4, decode=False)
BOTH = StepFilter(chunk=(2, 4), drafts_end=True)
FIRST_CHUNK, SECOND_CHUNK = (Query(0, start, 2, decode=False) for start in (0, 2))
BEHIND = StepFilter(chunk_behind_prompt=True)
ENTRY = KnownFailure("any", "reference-mismatch", "Why.", "https://example.org/1", ">=0")


def case_of(*batches):
    return PlannedCase(engine(), Scenario("mine", tuple(Step(tuple(b)) for b in batches)), None)


@pytest.mark.parametrize(
    ("steps", "batches", "count"),
    [
        (BOTH, [[ACCEPTS], [PLAIN, PROMPT], [PLAIN]], 2),
        (BOTH, [[ACCEPTS], [], [PROMPT], [PLAIN, PROMPT]], 1),
        (BOTH, [[REJECTS], [PLAIN, PROMPT]], 0),
        (BOTH, [[ACCEPTS], [PLAIN], [PLAIN, PROMPT]], 0),
        (BOTH, [[ACCEPTS], [ACCEPTS, PROMPT]], 0),
        (BOTH, [[ACCEPTS], [PLAIN, replace(PROMPT, count=5)]], 0),
        (StepFilter(chunk=(3, 4)), [[ACCEPTS], [PROMPT]], 1),
        (StepFilter(drafts_end=True), [[PLAIN], [ACCEPTS], [PLAIN]], 1),
        (StepFilter(uneven_decodes=True), [[PLAIN, PROMPT], [ACCEPTS, OTHER_PLAIN]], 1),
        (StepFilter(query=(1, 1)), [[], [PLAIN, PROMPT], [PLAIN]], 1),
        (StepFilter(length=(4, 9)), [[PLAIN, PROMPT], [PROMPT], [PLAIN]], 2),
        (StepFilter(requests=(2, 9)), [[PLAIN], [PLAIN, PROMPT]], 1),
        (StepFilter(requests=(0, 0)), [[PLAIN], [], [PLAIN]], 2),
        (StepFilter(requests=(1, 9)), [[], [PLAIN]], 1),
        (StepFilter(one_token=(1, 4)), [[PROMPT], [PLAIN, PROMPT], [PROMPT]], 2),
        (StepFilter(one_token=(2, 4)), [[PLAIN, PROMPT]], 0),
        (StepFilter(uniform=True), [[PROMPT], [PLAIN]], 1),
        (BEHIND, [[FIRST_CHUNK], [SECOND_CHUNK, PROMPT]], 1),
        (BEHIND, [[FIRST_CHUNK], [SECOND_CHUNK, replace(PROMPT, count=3)]], 0),
        (BEHIND, [[FIRST_CHUNK], [replace(ACCEPTS, start=2), replace(PROMPT, count=5)]], 1),
        (BEHIND, [[FIRST_CHUNK, PROMPT], [SECOND_CHUNK]], 0),
    ],
)
def test_steps_are_affected_from_the_first_that_has_all_of_the_keys(steps, batches, count):
    numbers = [each.number for each in affected(steps, case_of(*batches), None)]
    assert numbers == list(range(len(batches) - count + 1, len(batches) + 1))


@pytest.mark.parametrize(("room", "met"), [((0, 0), True), ((0, 9), True), ((1, 9), False)])
def test_a_request_s_room_is_what_the_model_s_length_leaves_it(room, met):
    last = Query(0, engine().setup.limits.max_model_len - 1, 1, decode=True)
    steps = StepFilter(room=room, uniform=True)
    assert not steps.problem("step")
    assert bool(affected(steps, case_of([last, OTHER_PLAIN]), None)) == met


def test_a_step_that_prefills_a_context_counts():
    case = case_of([Query(0, 70, 1, decode=True)])
    assert affected(StepFilter(chunk=(64, 64)), case, None)[0] == StepId(1, 2, context=True)


@pytest.mark.parametrize(("wrong", "verdict"), [(1, "fail"), (2, "known"), (3, "known")])
def test_a_finding_from_before_that_step_is_not_excused(wrong, verdict):
    steps = [step(id=StepId(number, 3)) for number in (1, 2, 3)]
    steps[wrong - 1].against_reference = (RowError(0, 8, 1),)
    case, entry = case_of([ACCEPTS], [PLAIN, PROMPT], [PLAIN]), replace(ENTRY, step=BOTH)
    assert decide(case, Evidence(FACTS, steps), [entry]).verdict == verdict


@pytest.mark.parametrize(
    ("last", "wrong", "verdict"),
    [(PLAIN, None, "pass"), (PLAIN, 1, "known"), (PROMPT, None, "fail"), (PROMPT, 1, "known")],
)
def test_a_faint_step_may_fail_and_need_not(last, wrong, verdict):
    entry = replace(ENTRY, step=StepFilter(chunk=(4, 4)), faint=StepFilter(one_token=(1, 1)))
    steps = [step(id=StepId(number, 2)) for number in (1, 2)]
    if wrong:
        steps[wrong - 1].against_reference = (RowError(0, 8, 1),)
    assert decide(case_of([PLAIN], [last]), Evidence(FACTS, steps), [entry]).verdict == verdict


def test_a_drafter_s_pass_belongs_to_its_step():
    finding = Finding("reference-mismatch", "Wrong.", at=StepId(1, 1, role="first draft"))
    entry = replace(ENTRY, step=StepFilter(chunk=(4, 4)))
    assert excuses(entry, finding, case_of([PROMPT]), Evidence())


def test_a_trigger_has_no_say_in_a_run_and_takes_the_scenario_s_place_in_an_exploration():
    entry = replace(ENTRY, trigger=StepFilter(chunk=(4, 4)))
    assert matches(entry, case_of([PLAIN])) and not matches(for_exploring(entry), case_of([PLAIN]))
    named = replace(entry, scenario="gate")
    assert not matches(named, case_of([PROMPT])) and matches(
        for_exploring(named), case_of([PROMPT])
    )
    assert not matches(for_exploring(replace(ENTRY, scenario="gate")), case_of([PROMPT]))


def test_decodes_within_still_selects_by_the_longest_request_of_a_decode():
    entry, long = replace(ENTRY, decodes_within=9), Query(1, 9, 1, decode=True)
    assert matches(entry, case_of([PLAIN])) and not matches(entry, case_of([PLAIN, long]))
