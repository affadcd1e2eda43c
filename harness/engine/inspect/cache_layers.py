"""The cache as slots of raw words, layer by layer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from vllm.v1.kv_cache_interface import MambaSpec

from harness.core.errors import BrokenRun
from harness.engine import older_vllm
from harness.engine.tensors import as_floats
from harness.graphs.memory import as_bytes

NULL_BLOCK = 0
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Slots(NamedTuple):
    numbers: Any
    """On the host."""
    pages: torch.Tensor
    offsets: torch.Tensor


class Layer:
    """A slot holds one token, or a whole recurrent state. Layers of different groups overlap."""

    def __init__(self, runner: Any, name: str, view: torch.Tensor, group: int) -> None:
        config = runner.kv_cache_config
        if view.dim() != 4:
            raise BrokenRun(f"cgcheck does not know the layout of the cache of {name}")
        self.name, self.group = name, group
        self.memory = as_bytes(view.untyped_storage())
        self.floats = as_floats(view, runner.model_config.dtype).transpose(1, 2)
        self._words = _as_words(view.view(torch.uint8)).transpose(1, 2)
        self.per_page: int = view.shape[2]
        self.per_block: int = len(view) // config.num_blocks * self.per_page
        of_group = config.kv_cache_groups[group]
        recurrent = isinstance(older_vllm.layer_specs(of_group)[name], MambaSpec)
        self.by_token = not recurrent and self.per_block == older_vllm.block_size(of_group)
        self.of_drafter = name in getattr(runner.speculator, "draft_attn_layer_names", ())
        module = runner.compilation_config.static_forward_context[name]
        self._states: Sequence[torch.Tensor] = module.kv_cache if recurrent else ()
        if any(s.untyped_storage().data_ptr() != self.memory.data_ptr() for s in self._states):
            raise BrokenRun(f"the state of {name} lies outside the cache")
        self._cells: dict[int, torch.Tensor] = {}
        self.null_block = self.slots(self.slots_of([NULL_BLOCK]))

    def slots_of(self, blocks: Sequence[int]) -> Any:
        first = numpy.array(blocks, dtype=numpy.int64)[:, None] * self.per_block
        return (first + numpy.arange(self.per_block)).ravel()

    def slots(self, numbers: Any) -> Slots:
        """Does not wait for the GPU, which is slow to answer while other engines share it."""
        places = torch.from_numpy(numpy.stack(numpy.divmod(numbers, self.per_page)))
        return Slots(numbers, *places.to(self.memory.device, non_blocking=True).unbind())

    def cells(self, memory: torch.Tensor) -> torch.Tensor:
        """[page, slot, head, word] of the cache's memory, or of a copy of it."""
        if (address := memory.data_ptr()) not in self._cells:
            self._cells[address] = _laid_over(memory, self._words)
        return self._cells[address]

    def read(self, memory: torch.Tensor, slots: Slots) -> torch.Tensor:
        return self.cells(memory)[slots.pages, slots.offsets]

    def write(self, memory: torch.Tensor, slots: Slots, values: torch.Tensor) -> None:
        self.cells(memory)[slots.pages, slots.offsets] = values

    def values(self, memory: torch.Tensor, slots: Slots) -> list[torch.Tensor]:
        """The numbers in that memory: for each part of a state, a row for each slot."""
        if not self._states:
            return [self.read(memory, slots).view(self.floats.dtype).flatten(1).float()]
        numbers = slots.pages * self.per_page + slots.offsets
        return [_laid_over(memory, state)[numbers].flatten(1).float() for state in self._states]

    def marker(self, seeded: torch.Generator) -> torch.Tensor:
        """The words of one slot, as some other request might have left it."""
        noise = torch.randn(self.floats.shape[2:], generator=seeded, device=seeded.device)
        return noise.to(self.floats.dtype).view(self._words.dtype)


def _laid_over(memory: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    return memory.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())


def _as_words(view: torch.Tensor) -> torch.Tensor:
    """Wider elements are copied and compared that much faster."""
    layout = view.shape[-1], *view.stride()[:-1], view.storage_offset()
    return view.view(_WORDS[math.gcd(8, view.untyped_storage().size(), *layout)])


def cache_layers(runner: Any, views: Mapping[str, torch.Tensor]) -> list[Layer]:
    """Recurrent ones first. A layer that borrows another's cache is left out."""
    groups = enumerate(runner.kv_cache_config.kv_cache_groups)
    layers = [
        Layer(runner, name, views[name], number)
        for number, group in groups
        for name in older_vllm.layer_specs(group)
    ]
    if len({layer.memory.data_ptr() for layer in layers}) != 1:
        raise BrokenRun("cgcheck needs the whole cache in one allocation")
    return sorted(layers, key=lambda layer: layer.by_token)
