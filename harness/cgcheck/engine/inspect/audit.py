"""Compares the whole cache with a copy of it, before and after each step."""

import itertools

import torch

from cgcheck.core.evidence import Inspection, StrayWrite
from cgcheck.engine.inspect.allowed_writes import AllowedWrites
from cgcheck.engine.inspect.cache_layers import Layer
from cgcheck.engine.tensors import any_of


class Audit:
    def __init__(self, layers: list[Layer], memory: torch.Tensor) -> None:
        self._layers, self._memory = layers, memory
        self._settled = self._memory.clone()
        self._markers: dict[Layer, torch.Tensor] = {}

    def settle(self) -> None:
        self._settled.copy_(self._memory)

    def restore(self) -> None:
        """Undoes all that has happened since the last look."""
        self._memory.copy_(self._settled)

    def is_settled(self) -> bool:
        """Whether nothing has happened since the last look."""
        return torch.equal(_words(self._memory), _words(self._settled))

    def mark(self, allowed: AllowedWrites, seeded: torch.Generator) -> None:
        """A missing write would be invisible where the right value is there already."""
        for layer in self._layers:
            if layer.by_token and not layer.of_drafter:
                self._markers[layer] = layer.marker(seeded)
                layer.write(self._memory, allowed.own(layer), self._markers[layer])

    def look(self, allowed: AllowedWrites, seen: Inspection) -> None:
        """Adds what has gone wrong since the last look."""
        for layer in self._layers:
            slots = allowed.writable(layer)
            layer.write(self._settled, slots, layer.read(self._memory, slots))
        marked = {
            layer: (layer.read(self._memory, allowed.own(layer)) == marker).all(-1).any(-1)
            for layer, marker in self._markers.items()
        }
        self._markers = {}
        nonfinite = [
            ~torch.cat(layer.values(self._memory, layer.null_block), dim=1).isfinite()
            for layer in self._layers
        ]
        changed, *flags = any_of(
            _words(self._memory) != _words(self._settled), *nonfinite, *marked.values()
        )
        if changed:
            stray = self._stray(allowed)
            seen.stray = seen.stray or stray
        if first := next(itertools.compress(self._layers, flags), None):
            seen.nonfinite_null_block = first.name
        if first := next(itertools.compress(marked, flags[len(nonfinite) :]), None):
            slot = allowed.own(first).numbers[int(marked[first].nonzero()[0])]
            seen.unwritten = allowed.position(first, int(slot))

    def _stray(self, allowed: AllowedWrites) -> StrayWrite | None:
        positions, blocks = [], set()
        for layer in self._layers:
            differs = layer.cells(self._memory) != layer.cells(self._settled)
            if len(slots := differs.any(-1).any(-1).flatten().nonzero().flatten()):
                blocks.update((slots // layer.per_block).tolist())
                positions.append(allowed.position(layer, int(slots[0])))
        self.settle()
        # Each overlapping layer sees the change, and the owner's names it best.
        first = min(positions, key=lambda position: position.request is None, default=None)
        return StrayWrite(first, len(blocks)) if first else None


def _words(memory: torch.Tensor) -> torch.Tensor:
    """These are compared eight times as fast."""
    return memory if len(memory) % 8 or not len(memory) else memory.view(torch.int64)
