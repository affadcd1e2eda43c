"""A pass says which checks ran, and one that was due and did not is an error."""

import pytest
from msgspec.structs import replace

from cgcheck.core.evidence import EagerRerun, Evidence, LaunchChange, RowError
from cgcheck.core.finding import CHECKS
from cgcheck.core.step import StepId
from cgcheck.results.verdict import decide
from tests.samples import FACTS, bug, evidence, inspection, known, planned, step

CLOSE, WRONG = RowError(0, 8, 0.001), RowError(0, 8, 1)


def rerun(worst=CLOSE, **changes):
    seen = EagerRerun(worst, 0, None, **changes)
    return evidence(inspection=inspection(bits_compared=False, eager_rerun=seen))


def test_a_healthy_graph_step_has_had_every_check():
    facts = replace(FACTS, solo_noise=0.01, batch_invariant=True)
    equal = (replace(CLOSE, error=0),)
    seen = Evidence(facts, [step(against_solo=(CLOSE,), against_eager=equal, against_alone=equal)])
    case = decide(planned(), seen)
    assert (case.verdict, case.checks) == ("pass", CHECKS)


@pytest.mark.parametrize(
    ("seen", "check", "cause"),
    [
        (evidence(against_eager=()), "eager", "not repeated"),
        (evidence(repeat_replayed=None), "eager", "not repeated"),
        (evidence(against_reference=()), "reference", "never compared"),
        (evidence(inspection=None), "writes", "not audited"),
        (evidence(inspection=inspection(poisoned=False)), "poison", "not run again"),
        (evidence(inspection=inspection(bits_compared=False)), "bits", "not held against"),
        (rerun(capture_error="out of memory"), "bits", "captured afresh: out of memory"),
        (evidence(unread_nodes=("CU_GRAPH_NODE_TYPE_HOST",)), "addresses", "NODE_TYPE_HOST"),
        (evidence(fields=()), "addresses", "no metadata"),
        (Evidence(replace(FACTS, backends={}), [step()]), "backend", "no layer"),
    ],
)
def test_a_check_that_was_due_and_did_not_run_makes_an_error(seen, check, cause):
    case = decide(planned(), seen)
    assert case.verdict == "error" and cause in case.reason and check not in case.checks


def test_one_step_without_a_check_is_enough():
    first, last = step(id=StepId(1, 2), against_eager=()), step(id=StepId(2, 2))
    case = decide(planned("3q1s9,3q1s10"), Evidence(FACTS, [first, last]))
    assert case.verdict == "error" and case.reason.startswith("step 1 of 2: the check `eager`")


@pytest.mark.parametrize(
    ("seen", "checks", "reason"),
    [
        (rerun(launch_changes=(LaunchChange("missing", "plan"),)), {"bits"}, "other kernels"),
        (rerun(launch_changes=(LaunchChange("wait"),)), {"bits"}, "waits for the GPU"),
        (
            evidence(
                inspection=inspection(bits_compared=False, eager_exception="ValueError: rows")
            ),
            {"poison", "bits"},
            "raises ValueError: rows",
        ),
        (
            evidence(inspection=inspection(bits_compared=False, only_padding=True)),
            {"poison", "bits"},
            "nothing but padding",
        ),
        (evidence(inspection=inspection(poison_undecided=True)), {"poison"}, "from run to run"),
    ],
)
def test_a_pass_lists_only_checks_that_ran_whole_and_gives_a_reason_for_each_other(
    seen, checks, reason
):
    case = decide(planned(), seen)
    assert case.verdict == "pass" and sorted([*case.checks, *case.waived]) == sorted(CHECKS)
    assert set(case.waived) == checks | {"solo", "invariance"}
    assert all(reason in case.waived[check] for check in checks)


def test_an_engine_under_vllm_s_scheduler_does_not_pass_without_its_audit():
    case = planned()
    served = replace(case.engine, setup=replace(case.engine.setup, vllm_scheduler=True))
    found = decide(replace(case, engine=served), evidence(inspection=None))
    assert found.verdict == "error" and "the cache was not audited" in found.reason


def test_a_float_that_the_graph_has_frozen_fails_however_little_it_changes():
    change = LaunchChange("float", "attend", "scale", "0.125", "0.126")
    case = decide(planned(), rerun(launch_changes=(change,), frozen=(change,)))
    assert [finding.kind for finding in case.findings] == ["frozen-launch", "output-mismatch"]
    assert case.verdict == "fail" and "scale of attend is 0.125" in case.findings[0].message


def test_wrong_rows_fail_whatever_else_did_not_run():
    assert decide(planned(), rerun(WRONG, capture_error="a sync")).verdict == "fail"


def test_a_known_failure_excuses_its_findings_and_no_missing_check():
    entry = known(bug("reference-mismatch"))
    assert decide(planned(), evidence(against_reference=(WRONG,)), entry).verdict == "known"
    unchecked = evidence(against_reference=(WRONG,), inspection=None)
    assert decide(planned(), unchecked, entry).verdict == "error"


def test_an_engine_without_graphs_lists_only_what_applies_to_it():
    seen = evidence(dispatched="eager", replayed=(), against_eager=(), repeat_replayed=None)
    case = decide(planned(graphs="NONE"), seen)
    assert case.verdict == "pass"
    assert case.checks == ("backend", "mode", "writes", "poison", "reference")


def test_without_a_reference_the_solo_truth_is_due():
    facts = replace(FACTS, noise=0, solo_noise=0.01, no_reference="there is none")
    seen = step(against_reference=())
    assert "`solo` did not run" in decide(planned(), Evidence(facts, [seen])).reason
    seen.against_solo = seen.against_eager
    assert decide(planned(), Evidence(facts, [seen])).verdict == "pass"
