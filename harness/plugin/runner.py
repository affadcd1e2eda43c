"""The plugin of a process that runs cases: a worker, or pytest itself without xdist."""

from collections.abc import Generator
from pathlib import Path

import pytest

from harness.engine.client import Engine
from harness.evidence import Evidence, Mishap
from harness.machine import places
from harness.matrix import PlannedCase
from harness.plugin.order import slowest_first
from harness.plugin.parcel import ATTRIBUTE, Parcel, pack
from harness.plugin.plan import Plan
from harness.report.failure import describe_failure
from harness.results.folder import pointer_lines
from harness.results.run import Case
from harness.results.verdict import decide, engine_record
from harness.scenario import Scenario
from harness.spec import EngineSpec

_PARCEL = pytest.StashKey[Parcel]()


class Runner:
    """Holds one engine at a time. The cases of an engine follow one another."""

    def __init__(self, plan: Plan, worker: int) -> None:
        self._plan = plan
        gpus = places(plan.site.gpus, plan.engine_bytes)
        self._gpu = gpus[worker % len(gpus)] if gpus else None
        self._engine: Engine | None = None
        self._introduced = False

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function.__name__ != "test_case" or "result" not in metafunc.fixturenames:
            return
        grouped = metafunc.config.pluginmanager.hasplugin("xdist")
        planned = self._plan.cases
        if hasattr(metafunc.config, "workerinput"):
            seconds = self._plan.request.durations.get(self._plan.site.survey.device, {})
            planned = slowest_first(planned, seconds)
        cases = [
            pytest.param(
                c, id=c.id, marks=[pytest.mark.xdist_group(c.engine.id)] if grouped else []
            )
            for c in planned
        ]
        metafunc.parametrize("result", cases, indirect=True)

    @pytest.fixture
    def result(self, request: pytest.FixtureRequest) -> Case:
        """A case that cannot run fails here, in its set-up, which pytest calls an error."""
        planned: PlannedCase = request.param
        evidence, log = Evidence(), ""
        if not planned.unsupported:
            engine = self._engine_for(planned)
            evidence = engine.run(planned.scenario)
            log = engine.new_log_text()
        case = self._decide(planned, evidence)
        record = engine_record(planned.engine.id, evidence)
        request.node.stash[_PARCEL] = Parcel(case, record, pointer_lines(case.id, evidence), log)
        if case.verdict == "error":
            tail = evidence.mishap.log if evidence.mishap else ""
            pytest.fail(f"{describe_failure(case)}\n\n{tail}".strip(), pytrace=False)
        return case

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        planned = item.callspec.params.get("result") if hasattr(item, "callspec") else None
        if call.when != "setup" or not isinstance(planned, PlannedCase):
            return report
        if _PARCEL in item.stash:
            parcel = item.stash[_PARCEL]
            del item.stash[_PARCEL]
        else:
            cause = call.excinfo.exconly() if call.excinfo else "it was not set up"
            mishap = Mishap("error", "running the case", cause)
            parcel = Parcel(self._decide(planned, Evidence(mishap=mishap)))
            self.close()
        if not self._introduced:
            parcel.blank, parcel.planned = self._plan.blank, len(self._plan.cases)
            self._introduced = True
        setattr(report, ATTRIBUTE, pack(parcel))
        return report

    def pytest_sessionfinish(self) -> None:
        self.close()

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _engine_for(self, planned: PlannedCase) -> Engine:
        if not self._engine or self._engine.spec.id != planned.engine.id:
            self.close()
            launcher, patience = Path(self._plan.site.launcher), self._plan.request.hang_timeout
            shares = self._shares_its_model(planned.engine)
            self._engine = Engine(launcher, planned.engine, self._gpu, patience, shares)
        return self._engine

    def _shares_its_model(self, engine: EngineSpec) -> bool:
        others = (case.engine for case in self._plan.cases if not case.unsupported)
        return any(o.setup.model == engine.setup.model and o.id != engine.id for o in others)

    def _decide(self, planned: PlannedCase, evidence: Evidence) -> Case:
        plan, engine = self._plan, planned.engine
        repeat = (
            *("--backend", engine.backend, "--mode", engine.mode),
            *("--engine", f"{engine.setup.name}/{engine.graphs}"),
            *_scenario_options(planned.scenario),
            *plan.run_options,
        )
        return decide(planned, evidence, plan.known, plan.request.strict, repeat)


def _scenario_options(scenario: Scenario) -> tuple[str, ...]:
    if scenario.is_short:
        return "--batch", scenario.text
    return *([f"--scenarios={scenario.file}"] if scenario.file else []), "--only", scenario.slug
