"""Which LoRA adapter each request of a scenario has."""

import random
from collections import defaultdict

from cgcheck.core.spec import Setup
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.schedule import schedule

NO_ADAPTER = 0


def adapter_count(setup: Setup) -> int:
    """Twice as many as the engine has slots for, so that they displace each other."""
    return 2 * setup.adapters


def assign_adapters(scenario: Scenario, setup: Setup) -> dict[int, int]:
    """Requests take turns among the adapters and none, as far as each of their steps has room.

    The room differs between scenarios, since vLLM has graphs for each number of adapters.
    """
    seeded = random.Random(scenario.seed)
    room = seeded.choice([setup.adapters, seeded.randint(1, setup.adapters)])
    turns = seeded.sample(range(1, 1 + adapter_count(setup)), adapter_count(setup))
    turns.insert(seeded.randint(1, room + 1), NO_ADAPTER)
    # A prefix is cached for its adapter alone.
    owners = {share.request: share.source for share in scenario.shares}
    steps_of: defaultdict[int, list[set[int]]] = defaultdict(list)
    for scheduled in schedule(scenario, setup.limits):
        active: set[int] = set()
        for query in scheduled.step.queries:
            steps_of[owners.get(query.request, query.request)].append(active)
    chosen = {}
    for turn, (request, steps) in enumerate(steps_of.items()):
        first = turn % len(turns)
        chosen[request] = adapter = next(
            each
            for each in turns[first:] + turns[:first]
            if each == NO_ADAPTER or all(each in step or len(step) < room for step in steps)
        )
        for active in steps if adapter != NO_ADAPTER else ():
            active.add(adapter)
    return chosen | {request: chosen[source] for request, source in owners.items()}
