"""The cache as slots of raw words, layer by layer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from vllm.v1.kv_cache_interface import MambaSpec

from harness.engine import older
from harness.engine.cache import as_floats
from harness.errors import BrokenRun
from harness.graphs.memory import as_bytes

NULL_BLOCK = 0
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Layer:
    """A slot holds one token, or a whole recurrent state. Layers of different groups overlap."""

    def __init__(self, runner: Any, name: str, view: torch.Tensor, group: int) -> None:
        config = runner.kv_cache_config
        if view.dim() != 4:
            raise BrokenRun(f"the deep checks do not know the layout of the cache of {name}")
        self.name, self.group = name, group
        self.memory = as_bytes(view.untyped_storage())
        self.floats = as_floats(view, runner.model_config.dtype).transpose(1, 2)
        self._words = _as_words(view.view(torch.uint8)).transpose(1, 2)
        self.per_block: int = len(view) // config.num_blocks * view.shape[2]
        of_group = config.kv_cache_groups[group]
        recurrent = isinstance(older.layer_specs(of_group)[name], MambaSpec)
        self.by_token = not recurrent and self.per_block == older.block_size(of_group)
        self.of_drafter = name in getattr(runner.speculator, "draft_attn_layer_names", ())
        module = runner.compilation_config.static_forward_context[name]
        self._states: Sequence[torch.Tensor] = module.kv_cache if recurrent else ()

    def host_slots(self, blocks: Sequence[int]) -> Any:
        first = numpy.array(blocks, dtype=numpy.int64)[:, None] * self.per_block
        return (first + numpy.arange(self.per_block)).ravel()

    def slots(self, blocks: Sequence[int]) -> torch.Tensor:
        return self.upload(torch.from_numpy(self.host_slots(blocks)))

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        """Does not wait for the GPU, which is slow to answer while other engines share it."""
        return values.to(self.memory.device, non_blocking=True)

    def cells(self, memory: torch.Tensor) -> torch.Tensor:
        """[page, slot, head, word] of the cache's memory, or of a copy of it."""
        view = self._words
        return memory.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())

    def read(self, memory: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        return self.cells(memory)[self._index(slots)]

    def write(self, memory: torch.Tensor, slots: torch.Tensor, values: torch.Tensor) -> None:
        self.cells(memory)[self._index(slots)] = values

    def values(self, slots: torch.Tensor) -> list[torch.Tensor]:
        """The numbers there now: for each part of a state, a row for each slot."""
        if self._states:
            return [state[slots].flatten(1).float() for state in self._states]
        return [self.read(self.memory, slots).view(self.floats.dtype).flatten(1).float()]

    def marker(self, seeded: torch.Generator) -> torch.Tensor:
        """The words of one slot, as some other request might have left it."""
        noise = torch.randn(self.floats.shape[2:], generator=seeded)
        return self.upload(noise.to(self.floats.dtype).view(self._words.dtype))

    def _index(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        per_page = self._words.shape[1]
        return slots // per_page, slots % per_page


def _as_words(view: torch.Tensor) -> torch.Tensor:
    """Wider elements are copied and compared that much faster."""
    sizes = (
        view.shape[-1],
        *view.stride()[:-1],
        view.storage_offset(),
        view.untyped_storage().size(),
    )
    return view.view(_WORDS[math.gcd(8, *sizes)])


def cache_layers(runner: Any, views: Mapping[str, torch.Tensor]) -> list[Layer]:
    """Recurrent ones first. A layer that borrows another's cache is left out."""
    groups = enumerate(runner.kv_cache_config.kv_cache_groups)
    layers = [
        Layer(runner, name, views[name], number)
        for number, group in groups
        for name in older.layer_specs(group)
    ]
    if len({layer.memory.data_ptr() for layer in layers}) != 1:
        raise BrokenRun("the deep checks need the whole cache in one allocation")
    return sorted(layers, key=lambda layer: layer.by_token)
