"""The plugin of pytest's main process: gathers the cases into the results folder."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import pytest
from msgspec.structs import replace

from cgcheck.core.errors import BadInput, Status
from cgcheck.core.text import printable
from cgcheck.plugin.case_message import ATTRIBUTE, CaseMessage, unpack
from cgcheck.plugin.memory import Memory
from cgcheck.report.terminal import render_summary
from cgcheck.results.engine_records import joined
from cgcheck.results.folder import ResultsFolder
from cgcheck.results.resume import Resumed
from cgcheck.results.run import Case, EngineRecord, Run, write_run
from cgcheck.results.stale import FILE_NAME
from cgcheck.results.unchecked import why_unchecked

_SECONDS_BETWEEN_SAVES = 2
_BYTES_A_RUN, _BYTES_A_CASE = 256 << 10, 1024
_UNFINISHED = "the run is still going, or was killed"


class Collector:
    def __init__(
        self, folder: ResultsFolder, shows_logs: bool, memory: Memory, resumed: Resumed
    ) -> None:
        self._folder, self._shows_logs, self._memory = folder, shows_logs, memory
        self._resumed = resumed
        self._blank: Run | None = None
        self._opened = False
        self._planned = self._collected = 0
        self._cases: dict[str, Case] = {}
        self._engines: dict[str, EngineRecord] = {}
        self._troubles: list[str] = []
        self._saved_at, self._unsaved = 0.0, ""
        self._final: Run | None = None

    def introduce(self, blank: Run, planned: int) -> None:
        if self._blank is None:
            self._blank, self._planned = self._resumed.added_to(blank), planned
            self._troubles += filter(None, [blank.incomplete])
        elif changes := self._blank.environment.changes_to(blank.environment):
            self._troubles.append(f"the workers differ in environment: {'; '.join(changes)}")

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._expect([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._expect(ids)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error and error != "keyboard-interrupt":
            self._troubles.append(f"the worker {node.gateway.id} died")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Taken off the report, which pytest keeps until the end.
        if packed := vars(report).pop(ATTRIBUTE, None):
            message = unpack(packed)
            with self._stopping_on_a_full_disk():
                self._add(message)
            self._memory.add(message, report.duration)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._opened:
            session.exitstatus = int(Status.BROKEN) if self._unsaved else session.exitstatus
            return
        self._folder.release()
        stopped = session.shouldstop or self._unsaved
        interrupted = exitstatus == pytest.ExitCode.INTERRUPTED and not stopped
        gave_up = session.shouldfail or session.shouldstop or session.config.option.maxfail
        broken = bool(self._troubles)
        if len(self._cases) < self._collected:
            how = "interrupted" if interrupted else "stopped"
            self._troubles.append(f"{how} after {len(self._cases)} of {self._collected} cases")
            broken = broken or not gave_up
        elif unchecked := why_unchecked(self._run("")):
            self._troubles.append(unchecked)
        with self._stopping_on_a_full_disk():
            self._save("; ".join(dict.fromkeys(self._troubles)))
        self._final = self._run("; ".join(dict.fromkeys(self._troubles)))
        self._memory.save(self._final)
        counts = self._final.count()
        if counts["fail"] and not (broken or self._unsaved):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif interrupted:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        elif self._final.incomplete or counts["error"]:
            session.exitstatus = int(Status.BROKEN)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._final:
            terminalreporter.section("cgcheck")
            terminalreporter.write(render_summary(self._final, terminalreporter.hasmarkup))
            terminalreporter.write_line(f"Results: {self._folder.path / FILE_NAME}")
        elif self._unsaved:
            terminalreporter.write_line(printable(self._unsaved))

    def _expect(self, ids: Sequence[str]) -> None:
        """The last run's files stay until there is a case to run."""
        self._collected = sum("::test_case[" in node_id for node_id in ids)
        if self._collected and self._blank:
            with self._stopping_on_a_full_disk():
                self._open()

    def _open(self) -> ResultsFolder:
        if not self._opened:
            self._folder.replace_run(run := self._run(_UNFINISHED))
            self._opened = True
            self._resumed.copy_files_to(self._folder)
            self._folder.reserve(_BYTES_A_RUN + _BYTES_A_CASE * (len(run.cases) + self._collected))
        return self._folder

    def _add(self, message: CaseMessage) -> None:
        if message.blank:
            self.introduce(message.blank, message.planned)
        self._cases[message.case.id] = message.case
        if record := message.engine:
            self._engines[record.id] = joined(self._engines.get(record.id, record), record)
        if self._unsaved:
            return
        folder = self._open()
        folder.add_pointers(message.pointers)
        if message.log:
            folder.add_log(message.case.engine, message.log)
            if self._shows_logs:
                print("", *map(printable, message.log.expandtabs().splitlines()), sep="\n")
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save(_UNFINISHED)

    def _save(self, incomplete: str) -> None:
        write_run(self._folder.path, self._run(incomplete))
        self._saved_at = time.monotonic()

    def _run(self, incomplete: str) -> Run:
        assert self._blank is not None
        return replace(
            self._blank,
            incomplete=incomplete,
            selection=replace(self._blank.selection, picked=self._collected < self._planned),
            engines=[*self._blank.engines, *self._engines.values()],
            cases=[*self._blank.cases, *self._cases.values()],
        )

    @contextlib.contextmanager
    def _stopping_on_a_full_disk(self) -> Iterator[None]:
        """What is on the disk by then is marked as incomplete or as stale."""
        try:
            yield
        except (BadInput, OSError) as error:
            self._unsaved = self._unsaved or f"the results cannot be saved: {error}"
            self._troubles.append(self._unsaved)
            self._folder.release()
            # xdist has a flag of its own. An exception here would be an internal error to it.
            controller = self._session.config.pluginmanager.get_plugin("dsession")
            (controller or self._session).shouldstop = self._unsaved
