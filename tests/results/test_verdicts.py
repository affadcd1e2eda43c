import pytest
from harness.results.known import matches, unused
from msgspec.structs import replace

from harness.core.evidence import (
    EagerRerun,
    EngineFailure,
    Evidence,
    LaunchChange,
    RowError,
    TensorField,
)
from harness.core.known import KnownFailure
from harness.core.survey import Environment, Survey
from harness.results.verdict import decide
from tests.samples import FACTS, evidence, inspection, planned, step, view

SURVEY = Survey(Environment("a GPU", "0.35.0", capability="8.9"), (), kernels={"llama": ("FA2",)})
ENTRY = KnownFailure("any", "moved-pointer", "It moves.", "https://example.org/1", ">=0.35,<0.36")
MOVED = (TensorField("layer 0", "seq_lens", view(1), view(2), ("kernel",)),)


def test_padding_is_read_from_the_step():
    assert decide(planned(), evidence()).padded is True
    assert decide(planned(), evidence(padded_requests=3, padded_tokens=3)).padded is False


@pytest.mark.parametrize(
    "seen",
    [
        Evidence(),
        Evidence(FACTS),
        evidence(against_reference=()),
        Evidence(failure=EngineFailure("error", "loading the model", "out of memory")),
    ],
)
def test_a_case_that_was_not_compared_is_an_error_and_never_a_pass(seen):
    assert decide(planned(), seen).verdict == "error"


def test_what_the_started_engine_does_not_claim_is_unsupported():
    facts = replace(FACTS, graph_support="UNIFORM_BATCH", resolved_graphs="FULL_DECODE_ONLY")
    seen = Evidence(facts, [step("q1s9_q3", dispatched="eager", replayed=())])
    case = decide(planned("q1s9_q3"), seen)
    assert case.verdict == "unsupported" and "UNIFORM_BATCH" in case.reason


def test_a_model_that_cannot_be_compiled_has_no_piecewise_case_and_keeps_its_decode_graphs():
    facts = replace(FACTS, has_pieces=False)

    def verdict(facts, batch):
        case = planned(batch)
        case = replace(case, engine=replace(case.engine, graphs="FULL_AND_PIECEWISE"))
        return decide(case, Evidence(facts, [step(batch, dispatched="eager", replayed=())])).verdict

    assert verdict(facts, "q1s9_q3") == "unsupported"
    assert verdict(facts, "3q1s9") == verdict(FACTS, "q1s9_q3") == "fail"


def test_a_hazard_fails_only_when_strict():
    seen = evidence(fields=(replace(MOVED[0], still_passed=True, still_equal=True),))
    assert decide(planned(), seen).verdict == "pass"
    assert decide(planned(), seen, strict=True).verdict == "fail"


def test_the_expected_finding_is_known():
    case = decide(planned(), evidence(fields=MOVED), [ENTRY])
    assert case.verdict == "known" and ENTRY.link in case.reason


def test_a_frozen_launch_is_part_of_the_known_mismatch_that_it_explains():
    seen = evidence(
        inspection=inspection(
            eager_rerun=EagerRerun(RowError(0, 8, 1), 0, None, (LaunchChange("missing", "plan"),))
        )
    )
    assert decide(planned(), seen).verdict == "fail"
    assert decide(planned(), seen, [replace(ENTRY, finding="output-mismatch")]).verdict == "known"


def test_an_address_that_may_be_a_leftover_changes_no_verdict_unless_strict():
    doubtful = (replace(MOVED[0], doubtful=True),)
    assert decide(planned(), evidence(fields=doubtful)).verdict == "pass"
    assert decide(planned(), evidence(fields=doubtful), strict=True).verdict == "fail"
    seen = evidence(fields=doubtful, against_eager=(RowError(0, 8, 1.0),))
    assert decide(planned(), seen).verdict == "fail"
    assert decide(planned(), seen, [replace(ENTRY, finding="output-mismatch")]).verdict == "known"


def test_an_entry_covers_the_effect_of_its_finding_and_not_its_cause():
    seen = evidence(fields=MOVED, against_eager=(RowError(0, 8, 1.0),))
    assert decide(planned(), seen, [ENTRY]).verdict == "known"
    case = decide(planned(), seen, [replace(ENTRY, finding="output-mismatch")])
    assert case.verdict == "fail" and "moved-pointer is not part" in case.reason


def test_an_unexpected_pass_fails():
    case = decide(planned(), evidence(), [ENTRY])
    assert case.verdict == "fail" and "unexpected pass" in case.reason


@pytest.mark.parametrize(
    "narrowing",
    [
        {"backend": "AN"},
        {"mode": "piecewise"},
        {"batch": "mixed"},
        {"padded": False},
        {"engine": "FULL_AND_PIECEWISE"},
        {"scenario": "3q1"},
    ],
)
def test_an_entry_for_other_cases_excuses_nothing(narrowing):
    assert (
        decide(planned(), evidence(fields=MOVED), [replace(ENTRY, **narrowing)]).verdict == "fail"
    )


def test_an_entry_covers_recurrent_layers_that_run_beside_the_backend_under_test():
    entry, case = replace(ENTRY, backend="short_conv"), planned()
    hybrid = replace(case.engine, setup=replace(case.engine.setup, also_runs=("SHORT_CONV",)))
    assert matches(entry, replace(case, engine=hybrid)) and not matches(entry, case)


def test_a_range_of_versions_takes_development_builds():
    assert ENTRY.holds_for("0.35.1.dev7+g1234567") and not ENTRY.holds_for("0.36.0")


def test_entries_that_match_nothing_are_flagged_unless_their_backend_cannot_run_here():
    entries = [
        ENTRY,
        replace(ENTRY, scenario="gone"),
        replace(ENTRY, vllm="<0.30"),
        replace(ENTRY, backend="ELSEWHERE"),
    ]
    flags = unused(entries, [planned()], SURVEY, absent=["ELSEWHERE"])
    assert [flag[:7] for flag in flags] == ["entry 2", "entry 3"]


def test_an_entry_whose_cases_take_another_kernel_than_other_setups_is_not_flagged():
    entry, case = replace(ENTRY, kernel="FA2"), replace(planned(), kernels=("FA3",))
    assert entry.is_about(SURVEY) and not unused([entry], [case], SURVEY, [])


def test_an_entry_for_an_engine_that_is_left_to_nightly_is_not_flagged():
    entry = KnownFailure("mine", "crash", "Why.", "https://example.org/1", ">=0", engine="a/FULL")
    assert not unused([entry], [planned()], SURVEY, [], ["MINE/a/FULL"])
    assert unused([entry], [planned()], SURVEY, [], ["MINE/a/PIECEWISE", "OTHER/a/FULL"])


@pytest.mark.parametrize(
    ("keys", "applies"),
    [
        ({"kernel": "FA2", "capability": ">=8,<9"}, True),
        ({"kernel": "FA3"}, False),
        ({"capability": "==9.0"}, False),
    ],
)
def test_an_entry_for_another_gpu_or_kernel_is_neither_used_nor_flagged(keys, applies):
    entry = replace(ENTRY, scenario="gone", **keys)
    assert entry.is_about(SURVEY) == bool(unused([entry], [planned()], SURVEY, [])) == applies
