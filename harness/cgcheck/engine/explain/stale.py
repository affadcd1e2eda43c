"""Finds the fields that a wrong step has not refilled, by running it with what they might hold."""

from collections.abc import Iterator

import torch

from cgcheck.core.evidence import StaleField
from cgcheck.engine.explain.candidates import Candidates, candidates
from cgcheck.engine.explain.held_step import HeldStep, Values
from cgcheck.engine.observe.snapshot import Key
from cgcheck.engine.tensors import row_errors

_MOST_FIELDS, _MOST_ROWS, _MOST_VALUES = 12, 8, 4


def stale_fields(step: HeldStep) -> Iterator[StaleField]:
    """A forward has collectives, so all ranks try the fields that any of them suspects."""
    if step.is_right({}):
        return
    tried = []
    for source, offered in candidates(step):
        values = _unrefilled(step, offered)
        suspects = step.repeater.channel.gather("suspects", list(values))
        keys = list(dict.fromkeys(key for own in suspects for key in own))[:_MOST_FIELDS]
        if needed := _fewest_that_repair(step, values, keys):
            yield from (_described(step, k, values[k], source, True) for k in needed if k in values)
            return
        tried.append((source, values, keys))
    # Nothing has the right values. A field still depends on the past if a new builder's differs.
    as_it_is = step.run({}).rows
    for source, values, keys in tried[1:2]:
        for key in keys:
            change = float(row_errors(step.run(_only(values, [key])).rows, as_it_is).max())
            if change > step.tolerance and key in values:
                yield _described(step, key, values[key], source, False)


def _unrefilled(step: HeldStep, offered: Candidates) -> Values:
    """The fields with elements that the step has left as they were, and that differ from these."""
    found: dict[int, tuple[Key, torch.Tensor]] = {}
    for key, other in offered.items():
        live = step.fields[key].tensor if key in step.fields else None
        if live is None or (live.dim(), live.dtype) != (other.dim(), other.dtype) or not live.dim():
            continue
        if (earlier := step.earlier.of(live)) is None or 0 in live.stride():
            continue
        shared = tuple(slice(min(sizes)) for sizes in zip(live.shape, other.shape, strict=True))
        wanted = live.clone()
        wanted[shared] = other[shared].to(live.device)
        if ((wanted != live) & (live == earlier)).any():
            found.setdefault(live.data_ptr(), (key, wanted))  # Of two names, the runner's is first.
    return dict(found.values())


def _fewest_that_repair(step: HeldStep, values: Values, keys: list[Key]) -> list[Key]:
    if not (keys and step.is_right(_only(values, keys))):
        alone = ([key] for key in keys if len(keys) > 1 and step.is_right(_only(values, [key])))
        return next(alone, [])
    for key in list(keys):
        others = [other for other in keys if other != key]
        keys = others if others and step.is_right(_only(values, others)) else keys
    return keys


def _only(values: Values, keys: list[Key]) -> Values:
    return {key: values[key] for key in keys if key in values}


def _described(
    step: HeldStep, key: Key, wanted: torch.Tensor, source: str, repairs: bool
) -> StaleField:
    live = step.fields[key].tensor
    held, wanted = live.reshape(len(live), -1), wanted.reshape(len(live), -1)
    rows = (differs := held != wanted).any(1).nonzero().flatten().tolist()
    columns = differs[rows[0]].nonzero().flatten().tolist()
    shown = slice(columns[0], min(columns[-1] + 1, columns[0] + _MOST_VALUES))
    were, are = (tuple(map(float, each[rows[0], shown].tolist())) for each in (held, wanted))
    column = columns[0] if live.dim() > 1 else None
    return StaleField(*key, tuple(rows[:_MOST_ROWS]), len(rows), column, were, are, source, repairs)
