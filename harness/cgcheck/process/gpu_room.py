"""Keeps the engines of a run within the memory that their GPUs had free when it began."""

import contextlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from cgcheck.core.spec import EngineSpec
from cgcheck.process.group import Cancelled

_SECONDS_BETWEEN_LOOKS = 0.1


class GpuRoom:
    """Each claim is an empty file, whose name has its process, its GPU and its bytes."""

    def __init__(
        self, launcher: Path, free: Mapping[str, int], rank_bytes: Callable[[EngineSpec], int]
    ) -> None:
        self._folder, self._free, self._rank_bytes = launcher / "claims", free, rank_bytes
        self._queue = FileLock(launcher / "claims.lock")

    @contextlib.contextmanager
    def claim(
        self, spec: EngineSpec, gpus: Sequence[str], cancelled: Callable[[], bool]
    ) -> Iterator[None]:
        """Waits for room. An engine that is too large gets its GPUs to itself, and may try."""
        needs: Counter[str] = Counter()
        for rank in range(spec.setup.ranks.count):
            needs[gpus[rank % len(gpus)]] += self._rank_bytes(spec)
        self._folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as claims:
            _wait_until(self._is_next, cancelled)
            try:  # Smaller engines stay behind this one, or it might never start.
                _wait_until(lambda: self._fits(needs), cancelled)
                for gpu, size in needs.items():
                    name = f"{os.getpid()} {gpu} {size} "
                    claims.enter_context(tempfile.NamedTemporaryFile(prefix=name, dir=self._folder))
            finally:
                self._queue.release()
            yield

    def _is_next(self) -> bool:
        with contextlib.suppress(Timeout):
            return bool(self._queue.acquire(blocking=False))
        return False

    def _fits(self, needs: Mapping[str, int]) -> bool:
        held: Counter[str] = Counter()
        for pid, gpu, size, _ in map(str.split, os.listdir(self._folder)):
            held[gpu] += int(size) * psutil.pid_exists(int(pid))
        return all(not held[gpu] or held[gpu] + needs[gpu] <= self._free[gpu] for gpu in needs)


def _wait_until(holds: Callable[[], bool], cancelled: Callable[[], bool]) -> None:
    while not holds():
        if cancelled():
            raise Cancelled
        time.sleep(_SECONDS_BETWEEN_LOOKS)
