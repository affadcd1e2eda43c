"""This machine's workers, which the twins of one diagnosis share."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from cgcheck.core.spec import EngineSpec
from cgcheck.diagnose.trial import Exploring, Trial
from cgcheck.planning.gpus import Gpu
from cgcheck.planning.machine import gpus_of_worker
from cgcheck.process.engine_slot import EngineSlot
from cgcheck.scenarios.scenario import Scenario

_LEAST_SHARE = 30
"""Starting an engine takes about as long as this many scenarios."""


class Workers:
    def __init__(
        self, launcher: Path, gpus: tuple[Gpu, ...], engine_bytes: int, count: int, patience: float
    ) -> None:
        self.count = count
        self._launcher, self._patience = launcher, patience
        self._pool = ThreadPoolExecutor(count)
        self._trials: list[Trial] = []
        self._free: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
        self._taking = threading.Lock()
        for number in range(count):
            self._free.put(gpus_of_worker(gpus, engine_bytes, number))

    def start(
        self,
        scenarios: Sequence[tuple[EngineSpec, Sequence[Scenario]]],
        room: int,
        exploring: Exploring | None = None,
        ends_at_a_failure: bool = False,
    ) -> tuple[Trial, list[Future[None]]]:
        """With `room` for more workers than it has engines, several share an engine's scenarios."""
        parts = list(_parts(scenarios, room))
        self._trials.append(trial := Trial(sum(len(each) for _, each in parts), ends_at_a_failure))
        futures = []
        for number, (engine, part) in enumerate(parts):
            own = exploring and exploring._replace(seed=exploring.seed + number)
            futures.append(self._pool.submit(trial.work, self.slot, engine, part, own))
        return trial, futures

    def close(self) -> None:
        for trial in self._trials:
            trial.cancelled.set()
        self._pool.shutdown()

    @contextlib.contextmanager
    def slot(self, cancelled: Callable[[], bool], alone: bool) -> Iterator[EngineSlot]:
        with self._taking:  # Two that had each taken some places would wait for ever.
            places = [self._free.get() for _ in range(self.count if alone else 1)]
        try:
            slot = EngineSlot(self._launcher, places[0], self._patience, cancelled)
            with contextlib.closing(slot):
                yield slot
        finally:
            for gpus in places:
                self._free.put(gpus)


def _parts(
    scenarios: Sequence[tuple[EngineSpec, Sequence[Scenario]]], room: int
) -> Iterator[tuple[EngineSpec, Sequence[Scenario]]]:
    """Ranks that share a GPU gain nothing from a second engine."""
    for engine, own in scenarios:
        count = max(1, min(room // len(scenarios), len(own) // _LEAST_SHARE))
        count = 1 if engine.setup.ranks.count > 1 else count
        yield from ((engine, own[first::count]) for first in range(count) if own)
