"""Runs rounds side by side, and investigates what they find in the order of the rounds."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from harness.engine.client import Cancelled
from harness.explore.coverage import Coverage
from harness.explore.dossier import Dossier
from harness.explore.investigate import Investigation
from harness.explore.lab import ERROR, Lab, Symptom, Trial
from harness.explore.rounds import Round

NewLab = Callable[[Callable[[], bool]], Lab]
"""It gets a way to ask whether its work is cancelled."""
_MOST_FAILED_STARTS = 32
"""After so many in a row, more time would show nothing new."""


class Search:
    """Of several sightings, the earliest round's is shrunk, whichever came first by the clock."""

    def __init__(
        self,
        rounds: Iterable[Round],
        open_dossier: Callable[[Symptom], Dossier],
        seconds: float = math.inf,
    ) -> None:
        self._rounds = enumerate(rounds)
        self._open_dossier = open_dossier
        self._deadline = time.monotonic() + seconds
        self._gives_up = seconds < math.inf
        self.lock = threading.Lock()
        self.stopped = threading.Event()
        self.coverage = Coverage()
        self.dossiers: list[Dossier] = []
        self._by_symptom: dict[Symptom, Dossier] = {}
        self.finished_rounds = self._failed_starts = 0
        self._over: set[int] = set()
        self._all_over_before = 0
        self._ripe: deque[Dossier] = deque()

    @property
    def unconcluded(self) -> int:
        return sum(not each.concluded and each.symptom.kind != ERROR for each in self.dossiers)

    def work(self, new_lab: NewLab) -> None:
        """Returns when nothing is left. Investigations go on after the time is up."""
        while not self.stopped.is_set():
            with self.lock:
                dossier = self._ripe.popleft() if self._ripe else None
                turn = None if dossier or self._time_is_up() else next(self._rounds, None)
            if not (dossier or turn):
                return
            lab = new_lab(self.stopped.is_set if dossier else self._time_is_up)
            with contextlib.closing(lab), contextlib.suppress(Cancelled):
                if dossier:
                    _investigate(lab, dossier)
                elif turn:
                    self._play(lab, *turn)

    def _time_is_up(self) -> bool:
        return self.stopped.is_set() or time.monotonic() > self._deadline

    def _play(self, lab: Lab, number: int, round_: Round) -> None:
        try:
            for trial in round_(lab):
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
                self.dossiers.append(self._open_dossier(symptom))
                self._by_symptom[symptom] = self.dossiers[-1]
            self._by_symptom[symptom].sighted(number, trial)

    def _end(self, number: int) -> None:
        self._over.add(number)
        while (oldest := self._all_over_before) in self._over:
            self._over.remove(oldest)
            self._all_over_before += 1
            for dossier in [each for each in self.dossiers if each.round == oldest]:
                self._ripen(dossier)

    def _ripen(self, dossier: Dossier) -> None:
        """One cause may move many tensors, and which comes first depends on the batch."""
        alike = [each for each in dossier.trial.symptoms if each.kind == dossier.symptom.kind]
        for earlier in sorted(self.dossiers, key=lambda each: each.round):
            if earlier.round < dossier.round and earlier.symptom in alike:
                earlier.absorb(dossier)
                self._by_symptom[dossier.symptom] = earlier
                self.dossiers.remove(dossier)
                return
        if dossier.symptom.kind != ERROR:
            self._ripe.append(dossier)


def _investigate(lab: Lab, dossier: Dossier) -> None:
    investigation = Investigation(lab, dossier.trial, dossier.symptom, dossier.confirmed)
    if investigation.confirm():
        investigation.shrink()
        dossier.conclude("shrunk" if len(dossier.trial.history) == 1 else "confirmed")
    else:
        dossier.conclude("not confirmed")
