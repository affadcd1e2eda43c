"""Tells in microseconds whether a graph's tensors are as they were at its last replay."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from cgcheck.engine.observe.observer import SLOTS, Pass
from cgcheck.engine.observe.snapshot import Key, Snapshot
from cgcheck.engine.observe.walk import route


class _Probe(NamedTuple):
    layer: str
    lookups: list[Callable[[Any], Any]] | None
    """None for the layer's slot mapping."""
    seen: tuple[int, tuple[int, ...], torch.dtype]


class Probes:
    def __init__(self, built: Pass, live: Snapshot, keys: Iterable[Key]) -> None:
        self._probes = []
        for layer, name in keys:
            view, tensor, _ = live[layer, name]
            lookups = None if name == SLOTS else route(built.roots[layer], name)
            self._probes.append(_Probe(layer, lookups, (view.address, view.stride, tensor.dtype)))

    def hold(self, built: Pass) -> bool:
        roots, slot_mappings = built.roots, built.slot_mappings
        try:
            for layer, lookups, seen in self._probes:
                value: Any = (slot_mappings if lookups is None else roots)[layer]
                for lookup in lookups or ():
                    value = lookup(value)
                if (value.data_ptr(), value.stride(), value.dtype) != seen:
                    return False
        except (AttributeError, LookupError, TypeError):  # It is gone, or no tensor now.
            return False
        return True
