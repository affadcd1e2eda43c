"""Puts values that vLLM could have left where no real row may look. See docs/checks.md."""

from collections.abc import Iterable

import torch

from cgcheck.engine.inspect.allowed_writes import AllowedWrites
from cgcheck.engine.inspect.cache_layers import Layer
from cgcheck.graphs import Block
from cgcheck.graphs.memory import as_bytes, borrowed

ALL_BITS = 0xFF
"""NaN in every type of float."""


def poison_cache(
    layers: list[Layer], allowed: AllowedWrites, before: torch.Tensor, seeded: torch.Generator
) -> None:
    """Keeps only the contexts of the step's requests. The rest is finite, as vLLM leaves it."""
    markers = {layer: layer.marker(seeded) for layer in layers}
    for layer, marker in markers.items():
        layer.cells(layer.memory).copy_(marker)
    for layer, marker in markers.items():
        # An overlapping layer's marker need not be finite in this one's type.
        layer.write(layer.memory, allowed.held(layer), marker)
        context = allowed.context(layer)
        layer.write(layer.memory, context, layer.read(before, context))


def fill_free_blocks(blocks: Iterable[Block], byte: int, device: torch.device) -> None:
    """Whoever gets such a block finds there what another graph or forward has left."""
    for block in blocks:
        as_bytes(borrowed(block.address, block.size, device)).fill_(byte)
