"""The plugin of a process that runs cases: a worker, or pytest itself without xdist."""

from collections import Counter
from collections.abc import Generator
from pathlib import Path

import pytest
from msgspec.structs import replace

from cgcheck.bugs.excuses import KnownBugs
from cgcheck.bugs.installed import InstalledVllm
from cgcheck.core.evidence import EngineFailure, Evidence
from cgcheck.planning.cases import selecting_options
from cgcheck.planning.costs import Costs
from cgcheck.planning.plan import Plan
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.plugin.case_message import ATTRIBUTE, CaseMessage, pack
from cgcheck.report.failure import describe_failure
from cgcheck.results.engine_records import engine_record
from cgcheck.results.folder import file_stem, log_of
from cgcheck.results.planned_run import planned_run
from cgcheck.results.pointers import pointer_lines
from cgcheck.results.run import Case
from cgcheck.results.verdict import decide
from cgcheck.session.dealing import groups, slowest_first
from cgcheck.session.machine import machine_of
from cgcheck.session.session import Rules

_MESSAGE = pytest.StashKey[CaseMessage]()
_DUMPS_AN_ENGINE = 3


class Runner:
    """The cases of an engine follow one another."""

    def __init__(
        self, plan: Plan, durations: Costs, worker: int | None, remote: bool = False
    ) -> None:
        """`worker` is None without xdist. The controller knows nothing of a `remote` machine."""
        self._plan, survey = plan, plan.host.survey
        vllm = InstalledVllm(survey.environment, survey.package)
        known = KnownBugs(plan.options.known, vllm, not plan.selection.changes_engines)
        rules = Rules(plan.options.strict, known, explains=True, gives_up=True)
        self._session = machine_of(plan).session(worker or 0, rules, only_worker=worker is None)
        self._seconds = durations.get(plan.host.survey.environment.device, {})
        self._dumps: Counter[str] = Counter()
        self._blank = planned_run(plan) if remote else None
        engines = {case.engine.id: case.engine for case in plan.cases if not case.unsupported}
        models = [engine.setup.model for engine in engines.values()]
        self._sharing = {name for name, e in engines.items() if models.count(e.setup.model) > 1}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function.__name__ != "test_case" or "result" not in metafunc.fixturenames:
            return
        grouped = metafunc.config.pluginmanager.hasplugin("xdist")
        planned, workers = self._plan.to_run, 1
        if workerinput := getattr(metafunc.config, "workerinput", None):
            planned = slowest_first(planned, self._seconds)
            workers = workerinput["workercount"] if self._plan.selection.changed else 1
        group_of = groups(planned, self._seconds, workers)
        cases = []
        for case in planned:
            marks = [pytest.mark.xdist_group(group_of[case.id])] if grouped else []
            cases.append(pytest.param(case, id=case.id, marks=marks))
        metafunc.parametrize("result", cases, indirect=True)

    @pytest.fixture
    def result(self, request: pytest.FixtureRequest) -> Case:
        """A case that cannot run fails here, in its set-up, which pytest calls an error."""
        planned: PlannedCase = request.param
        shares, dump = planned.engine.id in self._sharing, self._dump_file(planned)
        played = self._session.play(planned, self._repeat(planned), shares, dump)
        _, evidence, case, log, patched = played
        self._dumps[planned.engine.id] += bool(case.dump)
        if log and case.verdict in ("fail", "error"):
            case = replace(case, log=str(log_of(Path(self._plan.options.results), case.engine)))
        record = engine_record(planned.engine.id, patched or evidence, bool(patched))
        pointers = pointer_lines(case.id, evidence)
        request.node.stash[_MESSAGE] = CaseMessage(
            case, record, pointers, log, evidence.loaded, evidence.gpu_bytes
        )
        if case.verdict == "error":
            tail = evidence.failure.log if evidence.failure else ""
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
        if _MESSAGE in item.stash:
            message = item.stash[_MESSAGE]
            del item.stash[_MESSAGE]
        else:
            cause = call.excinfo.exconly() if call.excinfo else "it was not set up"
            failure = EngineFailure("error", "running the case", cause)
            case = decide(planned, Evidence(failure=failure), repeat=self._repeat(planned))
            message = CaseMessage(case)
            self._session.close()
        if self._blank:
            message.blank, message.planned, self._blank = self._blank, len(self._plan.to_run), None
        setattr(report, ATTRIBUTE, pack(message))
        return report

    def pytest_sessionfinish(self) -> None:
        self._session.close()

    def _dump_file(self, planned: PlannedCase) -> Path | None:
        folder = self._plan.options.dump
        if not folder or self._dumps[planned.engine.id] == _DUMPS_AN_ENGINE:
            return None
        return Path(folder, f"{file_stem(planned.id)}.safetensors")

    def _repeat(self, planned: PlannedCase) -> tuple[str, ...]:
        plan = self._plan
        return *selecting_options(planned, plan.selection.has_own_models), *plan.repeat_options
