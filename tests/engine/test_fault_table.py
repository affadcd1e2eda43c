"""The faults of `make faults` that no other test plants, and its table."""

import pytest

from tests.engines import kinds
from tests.fault_table import Line, has_its_scenarios, has_its_setup, judge, try_fault
from tests.faults.planted_faults.catalogue import EXPECTED
from tests.samples import case, run


@pytest.mark.parametrize(
    ("fault", "scenario"),
    [
        ("buffer-partly-refilled", "across a block of 16"),
        ("plan-made-once", "decode 3"),
        ("padded-into-fresh-tensors", "decode 3"),
        ("prefill-taken-for-decode", "one-token prefills"),
        ("stale-padding-slots", "narrow then wide"),
        ("dummy-run-keeps-slots", "idle between decodes"),
        ("rejected-drafts-kept", "drafts 3"),
        ("query-offsets-padded-with-zeros", "decode 3"),
        ("capture-batch-has-no-blocks", "one decode"),
        ("padding-requests-keep-their-lengths", "decode 3"),
        ("later-groups-skip-their-buffers", "decode 3"),
    ],
)
def test_a_scenario_of_the_gate_shows_the_fault_as_its_expected_kind(start, fault, scenario):
    setup = EXPECTED[fault].engine.partition("/")[0]
    found = start(fault, "FULL_DECODE_ONLY", setup=setup, sizes=(4,), explains=True)(scenario)
    assert found.verdict == "fail" and EXPECTED[fault].kind in kinds(found)


@pytest.mark.parametrize("change", [name for name, it in EXPECTED.items() if it.kind is None])
def test_a_harmless_change_passes(start, change):
    found = start(change, "FULL_DECODE_ONLY", sizes=(4,))("wide then narrow")
    assert (found.verdict, found.findings) == ("pass", ())


@pytest.mark.parametrize(
    ("fault", "result", "outcome"),
    [
        ("cloned-seq-lens", run(case("a", "fail"), case("b")), "caught"),
        ("cloned-seq-lens", run(case("a", "fail"), incomplete="-x"), "caught, stopped early"),
        ("cloned-seq-lens", run(case("a", "known")), "MISSED"),
        ("cloned-seq-lens", run(case("a", "error")), "BROKEN RUN"),
        ("plan-made-once", run(case("a", "fail")), "NOT AS output-mismatch"),
        (
            "plan-made-once",
            run(case("a", "fail"), incomplete="-x"),
            "STOPPED BEFORE output-mismatch",
        ),
        ("harmless-new-view", run(case("a", "fail")), "FALSE ALARM"),
        ("harmless-new-view", run(case(), incomplete="interrupted"), "BROKEN RUN"),
        ("harmless-new-view", run(case()), "passes"),
    ],
)
def test_the_table_tells_a_catch_from_a_miss_and_from_a_broken_run(fault, result, outcome):
    assert judge(fault, result).outcome == outcome


def test_the_table_says_which_kind_of_check_would_have_been_enough():
    line = judge("cloned-seq-lens", run(case("a", "fail")))
    assert (line.outputs_alone, line.addresses_alone) == ("no", "yes")


def test_a_run_that_stops_before_the_expected_kind_is_repeated_to_its_end(monkeypatch):
    def run_with_fault(name, options):
        whole = options[-1] == "--maxfail=0"
        return Line(name, "", "caught" if whole else "STOPPED BEFORE output-mismatch")

    monkeypatch.setattr("tests.fault_table.run_with_fault", run_with_fault)
    assert try_fault("plan-made-once", ["-x"], one_engine=True, emulated=True).outcome == "caught"


def test_a_fault_whose_setup_cannot_be_emulated_is_not_run():
    line = try_fault("fp8-graph-off-by-a-tenth", [], one_engine=True, emulated=True)
    assert line.outcome == "not run"


def test_each_fault_has_its_setup_on_a_gpu_or_under_emulation():
    assert [f for f in EXPECTED if not (has_its_setup(f, True) or has_its_setup(f, False))] == []


def test_a_second_fault_is_not_run_where_the_matrix_lacks_its_scenarios():
    assert all(has_its_scenarios(fault, emulated=False) for fault in EXPECTED)
    for fault in ("wrong-chunk-beside-a-new-prompt", "wrong-decode-beside-a-one-token-prompt"):
        assert try_fault(fault, [], True, True).outcome == "not run"
