"""Emulated engines with a planted fault, at limits that keep their start short."""

import contextlib
import os
from importlib import metadata
from pathlib import Path

import pytest
from msgspec.structs import replace

from cgcheck.bugs.excuses import KnownBugs
from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.proofs import patched_runs
from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec
from cgcheck.core.survey import EMULATED, Environment
from cgcheck.planning.host import launch_vllm
from cgcheck.planning.matrix import read_matrix
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.engine_slot import EngineSlot
from cgcheck.results.verdict import decide
from cgcheck.scenarios.scenario import short_form
from cgcheck.session.explaining import what_to_explain

VLLM, PACKAGE = metadata.version("vllm"), metadata.distribution("vllm").locate_file("vllm")
MATRIX = read_matrix(emulated=True, profile="nightly")
SETUPS = {row.setup.name: row.setup for row in MATRIX.entries}
SCENARIOS = {scenario.name: scenario for scenario in MATRIX.scenarios}


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    choice = tmp_path_factory.mktemp("fault") / "name"
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(Path(__file__).parent / "faults"), prepend=os.pathsep)
            patch.setenv("PLANTED_FAULT", f"@{choice}")
            patch.setenv("TMPDIR", str(choice.parent))
            folder = stack.enter_context(launch_vllm(emulated=True))
        yield folder, choice


@pytest.fixture
def start(launcher):
    folder, choice = launcher
    engines = []

    def call(
        fault,
        graphs,
        patience=120,
        setup="llama",
        sizes=(2, 4),
        shares=False,
        length=256,
        seats=4,
        backend="TRITON_ATTN",
        explains=False,
        **changes,
    ):
        choice.write_text(fault)
        small = replace(SETUPS[setup], limits=Limits(seats, 64, length, 1024, sizes), **changes)
        spec = EngineSpec(small.recurrent or backend, small, graphs)
        engine = EngineSlot(folder, (), patience)
        engines.append(engine)

        def run(batch, forced=None):
            played = replace(spec, forced=forced)
            scenario = batch
            if isinstance(batch, str):
                scenario = SCENARIOS.get(batch) or short_form(None, batch.split(","))
            run.evidence = engine.run(played, scenario, shares)
            run.planned = PlannedCase(played, scenario, None)
            case = decide(run.planned, run.evidence)
            if explains and (asked := what_to_explain(run.planned, run.evidence, case)):
                engine.explain(asked, run.evidence)
            return decide(run.planned, run.evidence)

        run.slot = engine
        return run

    yield call
    for engine in engines:
        engine.close()


def with_known_failures(run):
    """The verdict of the latest case, by cgcheck's records and with their proofs."""
    known = KnownBugs(built_in_bugs(), InstalledVllm(Environment(EMULATED, VLLM), str(PACKAGE)))
    return decide(run.planned, run.evidence, known, run_patched=patched_runs(run.slot, run.planned))


def kinds(case):
    return [finding.kind for finding in case.findings]
