"""Starts the slowest engines first, so that no worker is left with one of them at the end."""

import math
from collections import Counter
from collections.abc import Mapping

from harness.planning.cases import PlannedCase, running_engines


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
