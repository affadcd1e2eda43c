"""The committed GPU baselines, which CI cannot renew, against today's matrix."""

from pathlib import Path

import pytest

from harness.core.known import read_known
from harness.core.survey import AcceptedSetup, Backend, Environment, Survey
from harness.planning.assignment import assign_scenarios
from harness.planning.cases import cross
from harness.planning.matrix import CASES, read_matrix
from harness.results.known import matches
from harness.results.run import read_run

BASELINES = Path(__file__).parents[2] / "results/baselines"


@pytest.fixture(params=sorted(BASELINES.glob("nvidia-*")), ids=lambda folder: folder.name)
def run(request):
    return read_run(request.param)


def planned_cases(run):
    accepted = {}
    for engine in run.engines:
        backend, setup, _ = engine.id.split("/")
        accepted.setdefault(backend, {})[setup] = AcceptedSetup(setup, engine.graph_support, True)
    backends = tuple(Backend(name, tuple(of.values())) for name, of in accepted.items())
    matrix = read_matrix(emulated=False)
    rows = assign_scenarios(matrix.entries, matrix.scenarios)
    return {case.id: case for case in cross(rows, Survey(Environment(""), backends), ())}


def test_the_gate_still_has_every_case_of_the_baseline_and_at_most_64_engines(run):
    planned = planned_cases(run)
    assert {case.id for case in run.cases} <= set(planned)
    assert len({case.engine.id for case in planned.values() if not case.unsupported}) <= 64


def test_the_known_failures_excuse_exactly_what_went_wrong_on_the_gpu(run):
    planned, known = planned_cases(run), read_known(CASES / "known-failures.toml")
    for case in run.cases:
        entries = [entry for entry in known if matches(entry, planned[case.id])]
        faults = {finding.kind for finding in case.findings if not finding.hazard}
        assert faults - {"frozen-launch"} == {kind for entry in entries for kind in entry.kinds}, (
            case.id
        )
