"""Which data-parallel rank serves each request of a scenario."""

from cgcheck.core.step import Step
from cgcheck.scenarios.scenario import Scenario


def placement(scenario: Scenario, ranks: int) -> dict[int, int]:
    """Where the scenario does not say, the lower ranks get more, so that the batches are uneven."""
    if scenario.ranks:
        return dict(enumerate(scenario.ranks))
    turns = [rank for width in range(ranks, 0, -1) for rank in range(width)]
    homes = {request: turns[request % len(turns)] for request in scenario.contexts}
    return homes | {share.request: homes[share.source] for share in scenario.shares}


def last_batches(scenario: Scenario, ranks: int) -> tuple[Step, ...]:
    """Each rank's part of the last step."""
    last = scenario.steps[-1]
    return last.split(placement(scenario, ranks), ranks) if ranks > 1 else (last,)
