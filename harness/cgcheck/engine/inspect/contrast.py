"""Tells the rows that two ways to run a step compute differently from those that vary by chance.

A kernel that adds or selects with atomics gives other bits from run to run, but only in some rows.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch

from cgcheck.core.evidence import Poison
from cgcheck.engine.tensors import any_of
from cgcheck.process.channel import Channel

_T = TypeVar("_T")
CONTROLS = 5
"""How often a run must repeat its bits. Such a kernel may do so a few times by chance."""
_CONTROLS_AMID_CHANCE = 20
"""Once some rows are seen to vary, thousands of others each have a chance to look steady."""


class Contrast(NamedTuple):
    steady: torch.Tensor
    """The rows in which each way always gives the same bits, and the two ways differ."""
    differs: bool
    """Some row, on some rank, never had the same bits both ways."""
    undecided: bool
    """Some such row also varies from run to run."""
    repeatable: bool


def contrast(
    runs: tuple[Callable[[], _T], Callable[[], _T]],
    firsts: tuple[_T, _T],
    differences: Callable[[_T, _T], torch.Tensor],
    channel: Channel,
) -> Contrast:
    """Repeats both `runs`, which have given `firsts`. `differences` has a flag for each row."""
    one, other = firsts
    apart = differences(one, other)
    varies = torch.zeros_like(apart)
    for count in range(1, 1 + _CONTROLS_AMID_CHANCE):
        new_one, new_other = (run() for run in runs)
        varies |= differences(new_one, one) | differences(new_other, other)
        apart &= differences(new_one, other) & differences(one, new_other)
        apart &= differences(new_one, new_other)
        flags = apart & ~varies, apart & varies, varies
        steady, undecided, chance = any_on_any_rank(channel, *flags)
        if not (steady or undecided) or (count >= CONTROLS and not (steady and chance)):
            break
    return Contrast(apart & ~varies, steady or undecided, undecided, not chance)


class Suspect(NamedTuple, Generic[_T]):
    """A run with these poisons, which has given other bits than a clean one."""

    poisons: tuple[Poison, ...]
    outcome: _T
    steady: torch.Tensor | None
    """The rows that the poisons are sure to change. None if chance could have done it."""


def blame_poisons(
    run: Callable[[tuple[Poison, ...]], _T],
    poisons: tuple[Poison, ...],
    firsts: tuple[_T, _T],
    differences: Callable[[_T, _T], torch.Tensor],
    channel: Channel,
) -> tuple[Contrast, list[Suspect[_T]]]:
    """`firsts` are a clean run and one with all `poisons`, which differ.

    Each poison is tried alone. All together are blamed only if none is enough.
    """
    found = contrast((lambda: run(()), lambda: run(poisons)), firsts, differences, channel)
    clean, poisoned = firsts

    def suspects(used: tuple[Poison, ...], outcome: _T) -> list[Suspect[_T]]:
        changed = differences(outcome, clean)
        differs, sure = any_on_any_rank(channel, changed, steady := changed & found.steady)
        return [Suspect(used, outcome, steady if sure else None)] if differs else []

    alone = [each for poison in poisons for each in suspects((poison,), run((poison,)))]
    (together,) = suspects(poisons, poisoned)
    is_enough = (each.steady is not None or together.steady is None for each in alone)
    return found, alone if any(is_enough) else [together]


def any_on_any_rank(channel: Channel, *flags: torch.Tensor) -> list[bool]:
    """For each tensor, whether any of its elements is set on any rank."""
    return list(map(any, zip(*channel.gather("flags", any_of(*flags)), strict=True)))
