"""Draws an engine's limits."""

import dataclasses
from random import Random

from msgspec.structs import asdict, replace

from cgcheck.core.drafters import bounds_its_drafts
from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.limits import Limits
from cgcheck.explore.variant import Variant
from cgcheck.planning.matrix import ExploreLimits
from cgcheck.scenarios.drawing.numbers import spread

_SHORTEST_MODEL = 24
_MOST_DRAFTS = 4
_MOST_SIZES = 6


def varied(rng: Random, plain: Variant, ceiling: ExploreLimits, fixed: EngineChanges) -> Variant:
    """What the user has `fixed` stays as it is."""
    setup = plain.spec.setup
    limits, drafts = setup.limits, setup.drafts
    if drafts and fixed.drafts is None:
        most = drafts if bounds_its_drafts(setup.drafter or {}) else _MOST_DRAFTS
        drafts = rng.choice([drafts, rng.randint(1, most)])
    seats = fixed.max_num_seqs or _limit(rng, 1, min(ceiling.max_num_seqs, limits.max_num_seqs))
    longest = min(ceiling.max_model_len, limits.max_model_len)
    if whole_prompts := setup.kind.whole_prompts:  # Its longest prompt must fit one step.
        longest = min(longest, fixed.max_num_batched_tokens or ceiling.max_num_batched_tokens)
    length = fixed.max_model_len or _limit(rng, min(_SHORTEST_MODEL, longest), longest)
    if fixed.max_num_batched_tokens:
        seats = min(seats, max(1, fixed.max_num_batched_tokens // (1 + drafts)))
    budget = fixed.max_num_batched_tokens or _limit(
        rng,
        max(seats * (1 + drafts), length if whole_prompts else 0),
        ceiling.max_num_batched_tokens,
    )
    most = min(*ceiling.capture_sizes, budget, seats * length)
    largest = _limit(rng, 1 + drafts, most)
    others = range(rng.randrange(_MOST_SIZES))
    sizes = {largest, *(_rounded(rng, spread(rng, 1, largest)) for _ in others)}
    if min(sizes) > (whole := largest - largest % (1 + drafts)):
        sizes.add(whole)  # Or there would be no decode graph.
    # vLLM's scheduler lets requests overlap in its own way, so its cache is not made tight.
    cache = _limit(rng, length, min(ceiling.cache_tokens, limits.cache_tokens))
    cache *= not setup.vllm_scheduler
    drawn = asdict(Limits(seats, budget, length, cache, tuple(sorted(sizes))))
    changes = {key: value for key, value in drawn.items() if not getattr(fixed, key)}
    redrafted = None if drafts == setup.drafts else drafts
    return dataclasses.replace(plain, changes=replace(plain.changes, **changes, drafts=redrafted))


def _limit(rng: Random, least: int, most: int) -> int:
    """Mostly roomy, since a tight limit leaves few scenarios."""
    return max(least, _rounded(rng, max(spread(rng, least, most) for _ in range(3))))


def _rounded(rng: Random, value: int) -> int:
    """Servers use round numbers, and bugs hide among the others."""
    return rng.choice([value, value, 1 << (value.bit_length() - 1), value - value % 8 or value])
