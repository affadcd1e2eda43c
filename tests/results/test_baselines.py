"""The committed baselines, of which CI can renew no GPU's, against today's matrix."""

import itertools
from pathlib import Path

import pytest

from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.finding import CHECKS
from cgcheck.core.known import EXCUSED
from cgcheck.core.survey import AcceptedSetup, Backend, Environment, Survey
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.cases import cross
from cgcheck.planning.matrix import read_matrix
from cgcheck.planning.selection import names_engine
from cgcheck.results.run import read_run
from cgcheck.scenarios.scenario import slug_meant_by
from tests.engines import VLLM
from tests.faults.planted_faults.catalogue import EXPECTED

BASELINES = Path(__file__).parents[2] / "results/baselines"
RUNS = {
    str(file.parent.relative_to(BASELINES)): read_run(file)
    for file in sorted(BASELINES.rglob("results.json"))
}
OF_A_GPU = [name for name in RUNS if name.startswith("nvidia-")]


@pytest.fixture(params=OF_A_GPU)
def run(request):
    return RUNS[request.param]


def planned_cases(run):
    # An engine that a known bug keeps from starting has no record.
    stopped = {case.engine: "ALWAYS" for case in run.cases if case.verdict == "known"}
    levels = [*stopped.items(), *((e.id, e.graph_support) for e in run.engines)]
    # An engine records its weakest builder's level, and the plan goes by the backend's own.
    levels += [(e.id, "ALWAYS") for e in run.engines if e.id.endswith("/FULL")]
    accepted = {}
    for engine, level in levels:
        backend, setup, _ = engine.split("/")
        accepted.setdefault(backend, {})[setup] = AcceptedSetup(setup, level, True)
    matrix = read_matrix(False, run.selection.profile)
    rows = assign_scenarios(matrix.entries, matrix.scenarios)
    # In the order of a survey, since a backend's first setup fills its grid.
    backends = tuple(
        Backend(name, tuple(of[row.setup.name] for row in rows if row.setup.name in of))
        for name, of in accepted.items()
    )
    return {case.id: case for case in cross(rows, Survey(Environment(""), backends), ())}


def test_the_matrix_still_has_every_case_of_the_baseline_and_the_gate_at_most_136_engines(run):
    planned = planned_cases(run)
    engines = {case.engine.id for case in planned.values() if not case.unsupported}
    assert {case.id for case in run.cases if case.verdict != "unsupported"} <= set(planned)
    assert run.selection.profile == "nightly" or len(engines) <= 136


@pytest.mark.parametrize("name", RUNS)
def test_nothing_failed(name):
    assert not [case.id for case in RUNS[name].cases if case.verdict in ("fail", "error")]


@pytest.mark.parametrize("run", RUNS, indirect=True)
def test_every_pass_lists_the_checks_of_its_mode(run):
    assert not run.unused_known_failures
    for case in run.cases:
        due = {"backend", "mode"} | (set() if case.mode == "eager" else {"eager"})
        due |= {"addresses"} if case.mode == "full" else set()
        due |= set() if case.waived.get("writes") == "the model has no KV cache" else {"writes"}
        judged = due <= set(case.checks) and {"reference", "solo"} & set(case.checks)
        assert case.verdict != "pass" or judged, case.id
        assert case.verdict == "unsupported" or {*case.checks, *case.waived} == set(CHECKS)


@pytest.mark.parametrize("run", RUNS, indirect=True)
def test_no_log_of_a_machine_is_committed(run):
    assert not [case.id for case in run.cases if any(finding.log for finding in case.findings)]


def test_both_profiles_have_a_baseline_of_a_gpu():
    assert {RUNS[name].selection.profile for name in OF_A_GPU} == {"gate", "nightly"}


def test_every_setup_of_the_gate_and_20_backends_have_passed_on_a_hopper():
    gates = [RUNS[name] for name in OF_A_GPU if RUNS[name].selection.profile == "gate"]
    passed = [case for gate in gates for case in gate.cases if case.verdict == "pass"]
    entries = read_matrix(emulated=False).entries
    setups = {entry.setup.name for entry in entries if entry.setup.kernel != "TRTLLM_GEN"}
    assert setups <= {case.id.split("/")[1] for case in passed}
    assert len({case.backend for case in passed if case.mode == "full"}) >= 20


@pytest.mark.parametrize("run", RUNS, indirect=True)
def test_every_mode_has_passed_padded_and_unpadded_decode_and_mixed_batches(run):
    cells = {(c.mode, c.batch, c.padded) for c in run.cases if c.verdict == "pass"}
    grid = itertools.product(("piecewise", "full"), ("decode", "mixed"), (True, False))
    assert {*grid, ("eager", "decode", False), ("eager", "mixed", False)} <= cells


@pytest.mark.parametrize("run", RUNS, indirect=True)
def test_each_baseline_is_of_the_development_environment_s_vllm(run):
    assert run.environment.vllm == VLLM


def test_each_backend_has_passed_the_exact_checks(run):
    passed = [case for case in run.cases if case.verdict == "pass"]
    exact = {case.backend for case in passed if {"writes", "poison", "bits"} <= set(case.checks)}
    assert exact == {case.backend for case in passed}


def test_every_known_case_has_a_record_and_a_proof_if_that_has_a_patch(run):
    records = {bug.name: bug for bug in built_in_bugs()}
    for case in run.cases:
        assert bool(case.bugs) == (case.verdict == "known"), case.id
        for met in case.bugs:
            assert met.outcome in EXCUSED and records[met.name].confirmed == VLLM, case.id
            assert (met.outcome == "proved") == bool(records[met.name].patch), case.id


def test_nightly_shows_each_open_bug_in_the_cases_that_its_record_names():
    (nightly,) = (RUNS[name] for name in OF_A_GPU if RUNS[name].selection.profile == "nightly")
    missing = set()
    for bug in (bug for bug in built_in_bugs() if not bug.fixed):
        shown = [case.id for case in nightly.cases if any(m.name == bug.name for m in case.bugs)]
        for parts in (parts for trigger in bug.triggers for parts in trigger.must_fail or ()):
            missing |= set() if any(names_engine(parts, case) for case in shown) else {bug.name}
    assert not missing


def test_each_known_bug_of_the_gate_has_a_second_fault_in_cases_that_it_spoils():
    (gate,) = (RUNS[name] for name in OF_A_GPU if RUNS[name].selection.profile == "gate")
    spoiled = {(met.name, case.id) for case in gate.cases for met in case.bugs}
    planted = {
        (each.bug, f"{each.backend}/{each.engine}/{slug_meant_by(scenario)}")
        for each in EXPECTED.values()
        for scenario in each.scenarios
    }
    assert planted <= spoiled and {bug for bug, _ in planted} == {bug for bug, _ in spoiled}


def test_the_baseline_lacks_no_case_of_the_matrix(run):
    started = {
        engine.id.rpartition("/")[0] for engine in run.engines
    }  # Others' claims are guessed.
    cases = (case for case in planned_cases(run).values() if not case.unsupported)
    planned = {case.id for case in cases if case.engine.id.rpartition("/")[0] in started}
    assert planned <= {case.id for case in run.cases}


def test_nightly_has_each_case_of_the_gate_with_the_same_verdict():
    gate, nightly = (RUNS[name].cases for name in ("nvidia-h200", "nvidia-h200/nightly"))
    assert {(c.id, c.verdict) for c in gate} <= {(c.id, c.verdict) for c in nightly}
