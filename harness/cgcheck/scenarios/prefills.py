"""The steps of the solo truth: each request in one prefill, on an empty cache."""

import math
from collections.abc import Mapping

from cgcheck.core.limits import Limits
from cgcheck.core.step import Query, Step
from cgcheck.scenarios.scenario import Scenario

MOST_ALONE = MOST_TOGETHER = 8
"""A step takes tens of milliseconds on a large model, and a batch may have 136 requests."""


def prefills(lengths: Mapping[int, int], limits: Limits, together: bool) -> Scenario:
    """Of many requests, an even spread is alone, and the rest may share steps.

    Only a request that a step cannot hold is prefilled in chunks.
    """
    budget, steps = limits.max_num_batched_tokens, []
    room, seats = min(budget, limits.cache_tokens), min(MOST_TOGETHER, limits.max_num_seqs)
    spacing = math.ceil(len(lengths) / MOST_ALONE) if together else 1
    shared: list[list[Query]] = []
    for index, (request, length) in enumerate(lengths.items()):
        if index % spacing == 0 or length > room:
            chunks = ((start, min(budget, length - start)) for start in range(0, length, budget))
            steps += [Step((Query(request, *chunk, decode=False),)) for chunk in chunks]
            continue
        if not shared or len(shared[-1]) == seats or sum(q.end for q in shared[-1]) + length > room:
            shared.append([])
        shared[-1].append(Query(request, 0, length, decode=False))
    return Scenario("solo", (*steps, *(Step(tuple(queries)) for queries in shared)))
