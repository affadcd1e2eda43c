"""Generates scenarios that are cases of an engine."""

from collections.abc import Sequence
from random import Random

from cgcheck.explore.variant import Variant
from cgcheck.scenarios.drawing.random_script import draw_script
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.script import Script

_ATTEMPTS = 100


def generate(
    rng: Random, variant: Variant, blocks: Sequence[int], most_steps: int
) -> Scenario | None:
    """None only if the engine has room for no case at all."""
    for _ in range(_ATTEMPTS):
        script = draw_script(rng, variant.spec.setup, blocks, rng.randint(1, most_steps))
        if scenario := variant.case_of(script):
            return scenario
    return variant.case_of(Script({}, []))
