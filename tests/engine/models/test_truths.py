"""The solo truth, and when it judges in place of Transformers or beside it."""

import pytest
from msgspec.structs import replace

from cgcheck.checks.outputs import solo_tolerance, tolerance
from tests.engines import SETUPS, kinds

SHORT = {"sizes": (4,), "length": 32}


def test_without_transformers_a_healthy_engine_passes_and_says_what_judged_it(start):
    run = start("", "FULL_AND_PIECEWISE", setup="solo", sizes=(16,), length=32)
    for scenario in ("drafts 3", "drafts on a shared prefix", "preempted and resumed"):
        case = run(scenario)
        assert case.verdict == "pass", case
        assert case.checks[-2:] == ("eager", "solo")


def test_the_solo_truth_alone_catches_a_small_fault_that_every_mode_has(start):
    run = start("decodes-scale-off-by-a-tenth", "NONE", setup="solo", **SHORT)
    case = run("3q1s20")
    assert kinds(case) == ["reference-mismatch"] and "alone" in case.findings[0].message
    # Its decodes were wrong while the noise was measured, too.
    assert solo_tolerance(run.evidence.facts) < 0.01 < case.error


def test_a_sparse_setup_measures_a_second_noise_at_its_full_length(start, monkeypatch):
    monkeypatch.setitem(SETUPS, "sparse", replace(SETUPS["solo"], sparse=True))
    run = start("", "NONE", setup="sparse", **SHORT)
    assert run("q2").verdict == "pass" and 0 < run.evidence.facts.selection_noise < 0.01


def test_a_noisy_reference_costs_only_its_own_comparison(start):
    run = start("noisy-transformers", "NONE", **SHORT)
    case = run("3q1s9")
    assert (case.verdict, case.checks[-1]) == ("pass", "solo")
    assert "rounding alone" in run.evidence.facts.no_reference


def test_a_packed_cache_of_8_bits_has_both_truths_and_the_solo_one_is_tighter(start):
    run = start("", "FULL_DECODE_ONLY", setup="int8", **SHORT)
    case = run("3q1s20")
    assert (case.verdict, case.checks[-3:]) == ("pass", ("eager", "solo", "reference"))
    assert solo_tolerance(run.evidence.facts) < tolerance(run.evidence.facts) / 2


@pytest.mark.parametrize("setup", ["int8", "solo"])
def test_a_fault_in_decodes_cannot_pass_itself_off_as_the_loss_of_a_packed_cache(start, setup):
    run = start("newest-key-dropped", "NONE", setup=setup, options=SETUPS["int8"].options, **SHORT)
    assert run("3q1s20").verdict == "fail"
    assert solo_tolerance(run.evidence.facts) < 0.05


def test_the_solo_truth_runs_each_request_with_the_weights_that_it_had(start):
    options = SETUPS["int8"].options | {"enable_sleep_mode": True}
    run = start("", "NONE", setup="int8", options=options, **SHORT)
    case = run("a reload between decodes")
    assert case.verdict == "pass" and "solo" in case.checks, case
