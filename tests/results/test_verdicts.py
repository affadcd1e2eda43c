import pytest
from msgspec.structs import replace

from cgcheck.core.evidence import (
    EngineFailure,
    Evidence,
    RowError,
    TensorField,
)
from cgcheck.results.verdict import decide
from tests.samples import FACTS, evidence, planned, step, view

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


def test_an_address_that_may_be_a_leftover_changes_no_verdict_unless_strict():
    doubtful = (replace(MOVED[0], doubtful=True),)
    assert decide(planned(), evidence(fields=doubtful)).verdict == "pass"
    assert decide(planned(), evidence(fields=doubtful), strict=True).verdict == "fail"
    seen = evidence(fields=doubtful, against_eager=(RowError(0, 8, 1.0),))
    assert decide(planned(), seen).verdict == "fail"
