"""Threads that play cases side by side, for the commands that do not run under pytest-xdist."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait

from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.group import Cancelled
from cgcheck.session.machine import Machine
from cgcheck.session.session import Played, Rules, Session

_SECONDS_BETWEEN_NOTES = 10


class Workers:
    def __init__(self, machine: Machine, count: int) -> None:
        self.count, self._machine = count, machine
        self.sessions: list[Session] = []
        self.waiting_for_memory: list[PlannedCase] = []
        self._pool, self._closed = ThreadPoolExecutor(count), threading.Event()
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._taking = threading.Lock()
        for number in range(count):
            self._free.put(number)

    def submit(self, work: Callable[[], None]) -> Future[None]:
        return self._pool.submit(work)

    def wait(self, futures: Iterable[Future[None]], note_progress: Callable[[], None]) -> None:
        """Raises the first exception that any of them has."""
        busy = set(futures)
        while busy:
            done, busy = wait(busy, _SECONDS_BETWEEN_NOTES, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if busy:
                note_progress()

    def play(
        self,
        cases: Iterator[PlannedCase],
        keep: Callable[[Played], None],
        is_over: Callable[[], bool],
    ) -> None:
        """Plays one engine's cases. On a full GPU, it goes on once it has the machine alone."""
        with contextlib.suppress(Cancelled):
            for alone in (False, True):
                with self.session(is_over, alone) as session:
                    if alone:
                        self.waiting_for_memory.pop()
                    if not (again := _play(session, cases, keep, retries=not alone)):
                        return
                self.waiting_for_memory.append(again)
                cases = itertools.chain([again], cases)

    @contextlib.contextmanager
    def session(self, is_over: Callable[[], bool] = bool, alone: bool = False) -> Iterator[Session]:
        """Takes one worker's place, or those of all."""
        with self._taking:  # Two that had each taken some places would wait for ever.
            places = [self._free.get() for _ in range(self.count if alone else 1)]
        session = self._machine.session(
            places[0], Rules(), lambda: self._closed.is_set() or is_over()
        )
        self.sessions.append(session)
        try:
            yield session
        finally:
            self.sessions.remove(session)
            session.close()
            for place in places:
                self._free.put(place)

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)


def _play(
    session: Session, cases: Iterator[PlannedCase], keep: Callable[[Played], None], retries: bool
) -> PlannedCase | None:
    """Gives the case for which other engines may have left too little memory."""
    for planned in cases:
        played = session.play(planned)
        if retries and (failure := played.evidence.failure) and failure.out_of_memory:
            return planned
        keep(played)
        if not played.evidence.facts:  # The engine does not start.
            break
    return None
