"""Deals the cases to the workers, so that none is left with a slow engine at the end."""

import math
from collections import Counter
from collections.abc import Mapping

from cgcheck.planning.cases import running_engines
from cgcheck.planning.planned_case import PlannedCase

_FEWEST_CASES_A_PART = 24
"""Fewer would take less time than the start of their engine."""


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


def parts_of(counts: Mapping[str, int], seconds: Mapping[str, float], workers: int) -> Counter[str]:
    """By engine, how many workers share its cases. Spare `workers` help with the slowest."""
    parts = Counter(dict.fromkeys(counts, 1))
    for _ in range(workers - len(counts) if counts else 0):
        slowest = max(counts, key=lambda name: counts[name] * seconds.get(name, 1) / parts[name])
        if counts[slowest] < (parts[slowest] + 1) * _FEWEST_CASES_A_PART:
            break
        parts[slowest] += 1
    return parts


def groups(cases: list[PlannedCase], seconds: Mapping[str, float], workers: int) -> dict[str, str]:
    """By case, the group that one worker runs."""
    parts = parts_of(counts := running_engines(cases), seconds, workers)
    dealt: Counter[str] = Counter()
    found = {}
    for case in cases:
        engine = found[case.id] = case.engine.id
        if not case.unsupported:
            part = dealt[engine] * parts[engine] // counts[engine]
            found[case.id] += f"#{part + 1}" if part else ""
            dealt[engine] += 1
    return found
