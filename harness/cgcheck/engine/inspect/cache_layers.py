"""The cache as slots of raw words, layer by layer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec

from cgcheck.core.errors import BrokenRun
from cgcheck.engine import older_vllm
from cgcheck.engine.tensors import as_floats, as_words, row_errors
from cgcheck.graphs.memory import as_bytes

NULL_BLOCK = 0
_SIGN = 0x80
_SIGNS_BY_ROUNDING, _SIGNS_OF_SCALES = 0.25, 16
"""The most that may differ between right values: a share of a slot's, or all of a few scales."""

Layouts = Mapping[str, int | None]
"""For each packed layer, the bytes of a slot that its page keeps apart, behind the rest of all
slots. None if its slots could not be told apart."""


class Slots(NamedTuple):
    numbers: Any
    """On the host."""
    pages: torch.Tensor
    offsets: torch.Tensor


class Share(NamedTuple):
    """Under decode context parallelism, the ranks take turns at runs of a request's tokens."""

    rank: int = 0
    ranks: int = 1
    run: int = 1

    def among(self, tokens: int) -> int:
        """How many of a request's first tokens this rank keeps."""
        rounds, rest = divmod(tokens, self.ranks * self.run)
        return rounds * self.run + min(max(rest - self.rank * self.run, 0), self.run)

    def token(self, kept: int) -> int:
        """The position of the one that it keeps at this place."""
        rounds, rest = divmod(kept, self.run)
        return (rounds * self.ranks + self.rank) * self.run + rest


class Layer:
    """A slot holds a token, several compressed ones, or a state. Layers of other groups overlap."""

    def __init__(
        self, runner: Any, name: str, view: torch.Tensor, group: int, whole_blocks: bool = False
    ) -> None:
        config = runner.kv_cache_config
        if view.dim() != 4:
            raise BrokenRun(f"cgcheck does not know the layout of the cache of {name}")
        self.name, self.group = name, group
        self.memory = as_bytes(view.untyped_storage())
        self.floats = as_floats(view, runner.model_config.dtype).transpose(1, 2)
        self._words = as_words(view).transpose(1, 2)
        self.per_page: int = view.shape[2]
        self.per_block: int = len(view) // config.num_blocks * self.per_page
        of_group = config.kv_cache_groups[group]
        spec = older_vllm.layer_specs(of_group)[name]
        recurrent, self.packed = isinstance(spec, MambaSpec), is_packed(spec)
        self.tokens_a_slot, rest = divmod(older_vllm.block_size(of_group), self.per_block)
        # A ring takes its tokens in turns, and no slot mapping.
        mapped = getattr(of_group, "uses_slot_mapping", True)
        module = runner.compilation_config.static_forward_context[name]
        self.of_audio = getattr(module, "attn_type", "") == "encoder_decoder"
        """It caches an encoder's output, in a request's first step."""
        self.by_token = mapped and not (recurrent or rest or whole_blocks or self.of_audio)
        sharded = runner.use_dcp and getattr(of_group, "dcp_sharded", not recurrent)
        self.share = (
            Share(runner.dcp_rank, runner.dcp_size, runner.block_tables.cp_interleave)
            if sharded
            else Share()
        )
        owner = getattr(module, "kv_sharing_target_layer_name", None) or name
        self.of_drafter = owner in getattr(runner.speculator, "draft_attn_layer_names", ())
        """Not a drafter's layer that only reads its target's cache."""
        self._states: Sequence[torch.Tensor] = module.kv_cache if recurrent else ()
        if not all(0 <= self._offset(state) < len(self.memory) for state in self._states):
            raise BrokenRun(f"the state of {name} lies outside the cache")
        self.recurrent, self.cacheable = recurrent, getattr(of_group, "prefix_cacheable", True)
        self._cells: dict[int, torch.Tensor] = {}
        self.null_block = self.slots(self.slots_of([NULL_BLOCK]))

    def slots_of(self, blocks: Sequence[int]) -> Any:
        first = numpy.array(blocks, dtype=numpy.int64)[:, None] * self.per_block
        return (first + numpy.arange(self.per_block)).ravel()

    def slots(self, numbers: Any) -> Slots:
        """Does not wait for the GPU, which is slow to answer while other engines share it."""
        places = numpy.stack(numpy.divmod(numbers, self.per_page))
        return Slots(numbers, *async_tensor_h2d(places, self.memory.device, torch.int64).unbind())

    def cells(self, memory: torch.Tensor) -> torch.Tensor:
        """[page, slot, head, word] of the cache's memory, or of a copy of it."""
        if (address := memory.data_ptr()) not in self._cells:
            self._cells[address] = self._laid_over(memory, self._words)
        return self._cells[address]

    def read(self, memory: torch.Tensor, slots: Slots) -> torch.Tensor:
        return self.cells(memory)[slots.pages, slots.offsets]

    def write(self, memory: torch.Tensor, slots: Slots, values: torch.Tensor) -> None:
        self.cells(memory)[slots.pages, slots.offsets] = values

    def values(self, memory: torch.Tensor, slots: Slots) -> list[torch.Tensor]:
        """The numbers in that memory: for each part of a state, a row for each slot."""
        if not self._states:
            dtype = torch.uint8 if self.packed else self.floats.dtype
            return [self.read(memory, slots).view(dtype).flatten(1).float()]
        numbers = slots.pages * self.per_page + slots.offsets
        states = (self._laid_over(memory, state) for state in self._states)
        return [state[numbers].flatten(1).float() for state in states]

    def errors(self, values: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        """Of packed values only the signs can be read, which tell right from unrelated."""
        if not self.packed:
            return row_errors(values, truth)
        width, flipped = values.shape[-1], ((values >= _SIGN) != (truth >= _SIGN)).sum(-1)
        unrelated = flipped > max(_SIGNS_BY_ROUNDING * width, _SIGNS_OF_SCALES)
        return 2 * (flipped / width).sqrt() * unrelated

    def marker(self, seeded: torch.Generator) -> torch.Tensor:
        """The words of one slot, as some other request might have left it."""
        noise = torch.randn(self.floats.shape[2:], generator=seeded, device=seeded.device)
        return noise.to(self.floats.dtype).view(self._words.dtype)

    def _offset(self, view: torch.Tensor) -> int:
        """In bytes. An extensible cache gives each layer a storage of its own, in one range."""
        return view.data_ptr() - self.memory.data_ptr()

    def _laid_over(self, memory: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
        first = self._offset(view) // view.element_size()
        return memory.view(view.dtype).as_strided(view.shape, view.stride(), first)


def is_packed(spec: Any) -> bool:
    """Whether its values have a format of their own, and are no plain floats."""
    if not isinstance(spec, AttentionSpec) or spec.dtype.is_floating_point:
        return False
    return spec.kv_quant_mode != KVQuantMode.FP8_PER_TENSOR or bits_a_value(spec) != 8


def bits_a_value(spec: Any) -> float:
    values = spec.num_states * spec.num_kv_heads * (spec.head_size + spec.head_size_v)
    return float(8 * spec.real_page_size_bytes / values)


def planes(view: torch.Tensor, apart: int) -> Iterator[torch.Tensor]:
    """The first bytes of all of a page's slots, and then their last `apart` ones."""
    raw = view.view(torch.uint8)
    *outer, slots, width = raw.shape
    for first, size in ((0, width - apart), (width - apart, apart)):
        start = int(raw.storage_offset()) + first * slots
        yield raw.as_strided((*outer, slots, size), (*raw.stride()[:-2], size, 1), start)


def cache_layers(runner: Any, views: Mapping[str, torch.Tensor], layouts: Layouts) -> list[Layer]:
    """Recurrent ones first."""
    layers = []
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        for name in older_vllm.layer_specs(group):
            apart = layouts.get(name, 0)
            parts = planes(views[name], apart) if apart else [views[name]]
            layers += [Layer(runner, name, part, number, apart is None) for part in parts]
    if len({layer.memory.data_ptr() for layer in layers}) > 1:
        raise BrokenRun("cgcheck needs the whole cache in one allocation")
    return sorted(layers, key=lambda layer: layer.by_token)


def memory_of(layers: Sequence[Layer], device: torch.device) -> torch.Tensor:
    """The bytes of the whole cache. An encoder has none."""
    return layers[0].memory if layers else torch.empty(0, dtype=torch.uint8, device=device)
