"""A known bug without a patch excuses its own findings, in its own steps and requests."""

import re

import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.bugs.filters import glob_matches
from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.unused import Elsewhere, unused
from cgcheck.core.evidence import (
    CachePosition,
    Choices,
    EagerRerun,
    EngineFailure,
    Evidence,
    LaunchChange,
    RowError,
    StrayWrite,
    TensorField,
)
from cgcheck.core.known import Bounds, EngineFilter, RequestFilter, StepFilter
from cgcheck.core.step import StepId
from cgcheck.core.survey import Environment
from cgcheck.results.verdict import decide
from tests.samples import FACTS, bug, evidence, inspection, known, planned, step, view
from tests.seeded import given

MOVES = "moved-pointer: seq_lens of *"
WRONG = (RowError(0, 8, 1.0),)
STEPS = "q1s9_q1s5,q1s10_q1s6_q4,q1s11_q1s7_q1s5"
PROMPTS = RequestFilter(decode=False, tokens=4, number=2)


def moved(name="seq_lens", **more):
    return (TensorField("layer 0", name, view(1), view(2), ("kernel",), **more),)


def verdict(seen, *bugs, case=None):
    return decide(case or planned(), seen, known(*bugs)).verdict


def three_steps(number, **changes):
    """The second brings a third request. Step `number` has these changes."""
    steps = [
        step(id=StepId(n, 3), step=batch, **(changes if n == number else {}))
        for n, batch in enumerate(planned(STEPS).scenario.steps, 1)
    ]
    return Evidence(FACTS, steps)


def test_the_recorded_finding_is_known_and_the_case_names_the_bug():
    entry = bug(MOVES, link="https://example.org/1")
    case = decide(planned(), evidence(fields=moved()), known(entry))
    assert case.verdict == "known" and entry.link in case.reason
    assert [(met.name, met.outcome) for met in case.bugs] == [("mine", "signature")]


@pytest.mark.parametrize(
    ("second", "kind"),
    [
        ({"fields": moved() + moved("block_table")}, "moved-pointer"),
        ({"against_eager": WRONG}, "output-mismatch"),
        ({"inspection": inspection(stray=StrayWrite(CachePosition("a", 1), 1))}, "stray-write"),
    ],
)
def test_another_field_or_another_kind_fails_and_names_the_bug_that_came_near(second, kind):
    case = decide(planned(), evidence(**{"fields": moved()} | second), known(bug(MOVES)))
    assert case.verdict == "fail" and case.reason.startswith(f"{kind} is not part of the known")
    assert [(met.name, met.outcome) for met in case.bugs] == [("mine", "partly")]


@pytest.mark.parametrize(("error", "expected"), [(float("nan"), "known"), (1.0, "fail")])
def test_a_finding_without_a_field_can_be_told_by_its_message(error, expected):
    seen = evidence(against_eager=(RowError(0, 8, error),))
    assert verdict(seen, bug("output-mismatch: *NaN*")) == expected


def test_a_crash_is_known_only_by_its_exception():
    def dying(cause):
        return Evidence(failure=EngineFailure("crash", "warming up", cause))

    entry = bug("crash: *must have the same dtype*")
    assert verdict(dying("RuntimeError: q and k must have the same dtype."), entry) == "known"
    assert verdict(dying("the process was killed by SIGSEGV"), entry) == "fail"


def test_wrong_rows_belong_to_a_moved_tensor_only_from_its_step_on():
    entry, case = bug(MOVES, "output-mismatch"), planned(STEPS)
    for wrong, expected in ((1, "fail"), (2, "known"), (3, "known")):
        seen = three_steps(2, fields=moved())
        seen.steps[wrong - 1].against_eager = WRONG
        assert verdict(seen, entry, case=case) == expected
    assert verdict(evidence(against_eager=WRONG), entry) == "fail"
    harmless = moved(still_passed=True, still_equal=True)
    assert verdict(evidence(fields=harmless, against_eager=WRONG), entry) == "fail"


def test_a_finding_that_only_explains_need_not_be_recorded():
    rerun = EagerRerun(WRONG[0], 0, None, (LaunchChange("missing", "plan"),))
    seen = evidence(fields=moved(doubtful=True), inspection=inspection(eager_rerun=rerun))
    assert (verdict(seen), verdict(seen, bug("output-mismatch"))) == ("fail", "known")


@pytest.mark.parametrize(
    ("number", "request_", "expected"),
    [(2, 2, "known"), (3, 2, "known"), (2, 0, "fail"), (3, 1, "fail"), (1, 0, "fail")],
)
def test_only_the_requests_that_set_it_off_may_be_wrong_from_then_on(number, request_, expected):
    seen = three_steps(number, against_reference=(RowError(request_, 0, 1.0),))
    assert (
        verdict(seen, bug("reference-mismatch", request=PROMPTS), case=planned(STEPS)) == expected
    )


def test_a_second_fault_does_not_hide_behind_an_earlier_finding_of_its_kind():
    seen = three_steps(2, against_reference=(RowError(2, 0, 1.0),))
    seen.steps[2].against_reference = (RowError(2, 4, 1.0), RowError(0, 10, 0.5))
    assert verdict(seen, bug("reference-mismatch", request=PROMPTS), case=planned(STEPS)) == "fail"


@pytest.mark.parametrize(("number", "expected"), [(2, "known"), (3, "fail")])
def test_a_graph_that_differs_from_its_own_eager_forward_has_inherited_nothing(number, expected):
    seen = three_steps(
        number, inspection=inspection(eager_rerun=EagerRerun(RowError(2, 0, 1), 0, None))
    )
    assert verdict(seen, bug("output-mismatch", request=PROMPTS), case=planned(STEPS)) == expected


@pytest.mark.parametrize(
    ("trigger", "wrong", "expected"),
    [
        ("target", "first draft", "known"),
        ("first draft", "first draft", "known"),
        ("first draft", "target", "fail"),
    ],
)
def test_a_drafter_inherits_the_model_s_bug_and_not_the_other_way(trigger, wrong, expected):
    passes = [step(id=StepId(1, 1, role=role)) for role in ("target", "first draft")]
    next(each for each in passes if each.id.role == wrong).against_reference = WRONG
    entry = bug("reference-mismatch", step=StepFilter(trigger, uniform=True))
    assert verdict(Evidence(FACTS, passes), entry) == expected


def test_a_crash_counts_for_the_step_that_it_ends_though_that_left_no_evidence():
    def dying(number):
        failure = EngineFailure("crash", "a step", "CUDA error", at=StepId(number, 3))
        return Evidence(FACTS, three_steps(0).steps[: number - 1], failure)

    entry, case = bug("crash: CUDA*", request=PROMPTS), planned(STEPS)
    assert [verdict(dying(n), entry, case=case) for n in (1, 2)] == ["fail", "known"]


@pytest.mark.parametrize(
    "narrowing",
    [
        {"backend": "AN"},
        {"mode": "piecewise"},
        {"batch": "mixed"},
        {"padded": False},
        {"engine": "FULL_AND_PIECEWISE"},
        {"scenario": "3q1"},
        {"kernel": "FA3"},
        {"capability": "<9"},
        {"needs": EngineFilter(dcp=True)},
        {"needs": EngineFilter(head_size=(Bounds(max=64), Bounds(129)))},
        {"step": StepFilter(mode="eager")},
        {"step": StepFilter(requests=0)},
        {"step": StepFilter(all=RequestFilter(length=Bounds(max=8)))},
    ],
)
def test_an_entry_for_other_cases_excuses_nothing_and_expects_nothing(narrowing):
    choices, entry = Choices(("FA4",), head_size=128), bug(MOVES, **narrowing)
    assert verdict(replace(evidence(fields=moved()), choices=choices), entry) == "fail"
    assert verdict(replace(evidence(), choices=choices), entry) == "pass"


def test_an_entry_covers_recurrent_layers_that_run_beside_the_backend_under_test():
    entry, case = bug(MOVES, backend="short_conv"), planned()
    hybrid = replace(case.engine, setup=replace(case.engine.setup, also_runs=("SHORT_CONV",)))
    cases = replace(case, engine=hybrid), case
    assert [verdict(evidence(fields=moved()), entry, case=c) for c in cases] == ["known", "fail"]


def test_a_failure_names_the_entry_that_would_match_on_another_version():
    case = decide(planned(), evidence(fields=moved()), known(bug(MOVES, vllm="<0.30")))
    assert case.verdict == "fail"
    assert case.reason == "mine would match, but is for vLLM <0.30, and this is 0.35.0"


def test_a_range_of_versions_takes_development_builds():
    entry, seen = bug(MOVES, vllm=">=0.35,<0.36"), evidence(fields=moved())
    verdicts = (
        decide(planned(), seen, known(entry, vllm=v)) for v in ("0.35.1.dev7+g12", "0.36.0")
    )
    assert [case.verdict for case in verdicts] == ["known", "fail"]


@pytest.mark.parametrize(
    ("must_fail", "expected"),
    [(True, "fail"), (False, "pass"), (("llama/3q1s9",), "fail"), (("llama/other",), "pass")],
)
def test_a_pass_is_unexpected_where_an_entry_says_that_its_bug_always_shows(must_fail, expected):
    case = decide(planned(), evidence(), known(bug(MOVES, must_fail=must_fail)))
    assert (case.verdict, "unexpected pass" in case.reason) == (expected, expected == "fail")


@pytest.mark.parametrize(
    ("keys", "flagged"),
    [
        ({}, False),
        ({"scenario": "gone"}, True),
        ({"vllm": "<0.30"}, True),
        ({"request": RequestFilter(drafts=3)}, True),
        ({"backend": "mine", "engine": "a/PIECEWISE"}, True),
        ({"backend": "mine", "engine": "a/FULL"}, False),
        ({"backend": "elsewhere"}, False),
        ({"scenario": "later"}, False),
        ({"scenario": "gone", "capability": "==9.0"}, False),
        ({"kernel": "FA3"}, False),
    ],
)
def test_an_entry_is_flagged_unless_it_could_match_here_or_is_for_elsewhere(keys, flagged):
    vllm = InstalledVllm(Environment("a GPU", "0.35.0", capability="8.9"), "")
    elsewhere = Elsewhere(["ELSEWHERE"], ["MINE/a/FULL"], ["later"])
    assert bool(unused([bug(MOVES, **keys)], [planned()], vllm, elsewhere)) == flagged


@given(st.text("ab*[", max_size=6), st.text("ab[", max_size=6))
def test_a_star_stands_for_any_text_and_nothing_else_is_special(pattern, text):
    regex = ".*".join(map(re.escape, pattern.split("*")))
    assert glob_matches(pattern, text) == bool(re.fullmatch(regex, text))
