"""Compares the whole cache with a copy of it, before and after each step."""

import torch

from harness.engine.deep.claims import Claims
from harness.engine.deep.layers import NULL_BLOCK, Layer
from harness.evidence import Place, Stray


class Audit:
    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers
        self._memory = layers[0].memory
        self._settled = self._memory.clone()
        self._markers: dict[Layer, torch.Tensor] = {}

    def settle(self) -> None:
        self._settled.copy_(self._memory)

    def restore(self) -> None:
        """Undoes all that has happened since the last look."""
        self._memory.copy_(self._settled)

    def mark(self, claims: Claims, seeded: torch.Generator) -> None:
        """A missing write would be invisible where the right value is there already."""
        for layer in self._layers:
            if layer.by_token and not layer.of_drafter:
                self._markers[layer] = layer.marker(seeded)
                layer.write(self._memory, claims.own(layer), self._markers[layer])

    def unwritten(self, claims: Claims) -> Place | None:
        for layer, marker in self._markers.items():
            slots = claims.own(layer)
            marked = (layer.read(self._memory, slots) == marker).all(-1).any(-1).cpu()
            if marked.any():
                return claims.place(layer, int(slots[marked][0]))
        return None

    def stray(self, claims: Claims) -> Stray | None:
        """What has changed without a claim since the last look."""
        for layer in self._layers:
            slots = torch.cat([claims.own(layer), layer.slots(claims.open_blocks)])
            layer.write(self._settled, slots, layer.read(self._memory, slots))
        if torch.equal(_words(self._memory), _words(self._settled)):
            return None
        places, blocks = [], set()
        for layer in self._layers:
            differs = layer.cells(self._memory) != layer.cells(self._settled)
            if len(slots := differs.any(-1).any(-1).flatten().nonzero().flatten()):
                blocks.update((slots // layer.per_block).tolist())
                places.append(claims.place(layer, int(slots[0])))
        self.settle()
        # Each overlapping layer sees the change, and the owner's names it best.
        first = min(places, key=lambda place: place.request is None, default=None)
        return Stray(first, len(blocks)) if first else None

    def spoilt_null_block(self) -> str:
        for layer in self._layers:
            if not all(part.isfinite().all() for part in layer.values(layer.slots([NULL_BLOCK]))):
                return layer.name
        return ""


def _words(memory: torch.Tensor) -> torch.Tensor:
    """These are compared eight times as fast."""
    return memory if len(memory) % 8 else memory.view(torch.int64)
