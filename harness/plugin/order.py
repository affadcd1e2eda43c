"""Starts the slowest engines first, so that no worker is left with one of them at the end."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import msgspec

from harness.core.caches import cache_folder
from harness.core.errors import BadInput
from harness.core.files import write_atomically
from harness.planning.cases import PlannedCase, running_engines

Durations = dict[str, dict[str, float]]
"""By device and engine, the seconds that a case took on average, with its share of the start."""


def slowest_first(cases: list[PlannedCase], seconds: Mapping[str, float]) -> list[PlannedCase]:
    """Engines that were never timed come first, as their kernels may have to be built.

    Their backends take turns, so that all of those builds begin at once.
    """
    counts = running_engines(cases)
    backends = {case.engine.id: case.engine.backend for case in cases}
    turns: Counter[str] = Counter()
    ranks: dict[str, tuple[float, ...]] = {}
    for engine, count in counts.most_common():
        turns[backends[engine]] += 1
        ranks[engine] = -count * seconds.get(engine, math.inf), turns[backends[engine]], len(ranks)
    return sorted(cases, key=lambda case: ranks.get(case.engine.id, (math.inf,)))


def read_durations() -> Durations:
    """They only change the order, so a file that cannot be read counts as none."""
    try:
        return msgspec.json.decode(_file().read_bytes(), type=Durations)
    except (OSError, msgspec.DecodeError):
        return {}


def remember_durations(device: str, seconds: Mapping[str, float]) -> None:
    durations = read_durations()
    durations.setdefault(device, {}).update(seconds)
    with contextlib.suppress(BadInput):
        write_atomically(_file(), msgspec.json.encode(durations))


def _file() -> Path:
    return cache_folder() / "durations.json"
