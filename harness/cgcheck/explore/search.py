"""Runs rounds side by side, and investigates what they find in the order of the rounds."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from cgcheck.explore.bug_report import BugReport
from cgcheck.explore.coverage import Coverage
from cgcheck.explore.investigate import Investigation
from cgcheck.explore.rounds import Round
from cgcheck.explore.trials import ERROR, Symptom, Trial, TrialRunner
from cgcheck.process.group import Cancelled

NewRunner = Callable[[Callable[[], bool], bool], TrialRunner]
"""It gets a way to ask whether its work is cancelled, and whether to expect failures."""
_MOST_FAILED_STARTS = 32
"""After so many in a row, more time would show nothing new."""


class Search:
    """Of several sightings, the earliest round's is shrunk, whichever came first by the clock."""

    def __init__(
        self,
        rounds: Iterable[Round],
        open_report: Callable[[Symptom], BugReport],
        seconds: float = math.inf,
    ) -> None:
        self._rounds = enumerate(rounds)
        self._open_report = open_report
        self._deadline = time.monotonic() + seconds
        self._gives_up = seconds < math.inf
        self.lock = threading.Lock()
        self.stopped = threading.Event()
        self.coverage = Coverage()
        self.reports: list[BugReport] = []
        self._by_symptom: dict[Symptom, BugReport] = {}
        self.finished_rounds = self._failed_starts = 0
        self._over: set[int] = set()
        self._all_over_before = 0
        self._ripe: deque[BugReport] = deque()

    @property
    def unconcluded(self) -> int:
        return sum(not each.concluded and each.symptom.kind != ERROR for each in self.reports)

    def work(self, new_runner: NewRunner) -> None:
        """Returns when nothing is left. Investigations go on after the time is up."""
        while not self.stopped.is_set():
            with self.lock:
                report = self._ripe.popleft() if self._ripe else None
                next_round = None if report or self._time_is_up() else next(self._rounds, None)
            if not (report or next_round):
                return
            runner = new_runner(self.stopped.is_set if report else self._time_is_up, bool(report))
            with contextlib.closing(runner), contextlib.suppress(Cancelled):
                if report:
                    _investigate(runner, report)
                elif next_round:
                    self._play(runner, *next_round)

    def _time_is_up(self) -> bool:
        return self.stopped.is_set() or time.monotonic() > self._deadline

    def _play(self, runner: TrialRunner, number: int, round_: Round) -> None:
        try:
            for trial in round_(runner):
                with self.lock:
                    self._note(number, trial)
            with self.lock:
                self.finished_rounds += 1
        finally:
            with self.lock:
                self._end(number)

    def _note(self, number: int, trial: Trial) -> None:
        self.coverage.add(trial)
        self._failed_starts = 0 if trial.evidence.facts else self._failed_starts + 1
        if self._gives_up and self._failed_starts >= _MOST_FAILED_STARTS:
            self._deadline = -math.inf
        for symptom in trial.symptoms[:1]:
            if symptom not in self._by_symptom:
                self.reports.append(self._open_report(symptom))
                self._by_symptom[symptom] = self.reports[-1]
            self._by_symptom[symptom].sighted(number, trial)

    def _end(self, number: int) -> None:
        self._over.add(number)
        while (oldest := self._all_over_before) in self._over:
            self._over.remove(oldest)
            self._all_over_before += 1
            for report in [each for each in self.reports if each.round == oldest]:
                self._ripen(report)

    def _ripen(self, report: BugReport) -> None:
        """One cause may move many tensors, and which comes first depends on the batch."""
        alike = [each for each in report.trial.symptoms if each.kind == report.symptom.kind]
        for earlier in sorted(self.reports, key=lambda each: each.round):
            if earlier.round < report.round and earlier.symptom in alike:
                earlier.absorb(report)
                self._by_symptom[report.symptom] = earlier
                self.reports.remove(report)
                return
        if report.symptom.kind != ERROR:
            self._ripe.append(report)


def _investigate(runner: TrialRunner, report: BugReport) -> None:
    investigation = Investigation(runner, report.trial, report.symptom, report.confirmed)
    if investigation.confirm():
        investigation.shrink()
        report.conclude("shrunk" if len(report.trial.history) == 1 else "confirmed")
    else:
        report.conclude("not confirmed")
