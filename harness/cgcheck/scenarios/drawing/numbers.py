"""Draws numbers that lean toward an engine's edges."""

import math
from collections.abc import Sequence
from random import Random

from cgcheck.core.spec import Setup


def spread(rng: Random, least: int, most: int) -> int:
    """Every order of magnitude is as likely as the next."""
    drawn = int(math.exp(rng.uniform(math.log(least), math.log(max(least, most) + 1))))
    return max(least, min(drawn, most))


def near(rng: Random, edges: Sequence[int]) -> int:
    return max(1, rng.choice(edges) + rng.choice((-1, 0, 0, 1)))


def windows(setup: Setup) -> list[int]:
    found = (setup.model.get(key) for key in ("sliding_window", "attention_chunk_size"))
    return [size for size in found if isinstance(size, int) and size > 0]
