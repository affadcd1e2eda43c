"""Emulated engines with a planted fault, at limits that keep their start short."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.engine.client import Engine
from harness.engine.launcher import Launcher
from harness.matrix import PlannedCase
from harness.matrix_file import read_matrix
from harness.results.verdict import decide
from harness.scenario import short_form
from harness.spec import EngineSpec, Limits

MATRIX = read_matrix(emulated=True, profile="nightly")
SETUPS = {row.setup.name: row.setup for row in MATRIX.rows}
SCENARIOS = {scenario.name: scenario for scenario in MATRIX.scenarios}


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    choice = tmp_path_factory.mktemp("fault") / "name"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "faults"), prepend=os.pathsep)
        patch.setenv("PLANTED_FAULT", f"@{choice}")
        started = Launcher(emulated=True)
    yield started.folder, choice
    started.close()


@pytest.fixture
def start(launcher):
    folder, choice = launcher
    engines = []

    def call(
        fault, graphs, patience=120, setup="llama", sizes=(2, 4), shares=False, length=256, seats=4
    ):
        choice.write_text(fault)
        small = replace(SETUPS[setup], limits=Limits(seats, 64, length, 1024, sizes))
        spec = EngineSpec(small.recurrent or "TRITON_ATTN", small, graphs)
        engine = Engine(folder, spec, None, patience, shares)
        engines.append(engine)

        def run(batch):
            scenario = batch
            if isinstance(batch, str):
                scenario = SCENARIOS.get(batch) or short_form(None, batch.split(","))
            run.evidence = engine.run(scenario)
            return decide(PlannedCase(engine.spec, scenario, None), run.evidence)

        return run

    yield call
    for engine in engines:
        engine.close()


def kinds(case):
    return [finding.kind for finding in case.findings]
