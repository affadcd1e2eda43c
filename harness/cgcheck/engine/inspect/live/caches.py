"""What a step changes in a server's KV cache, which is far too large to copy.

A token's slot needs no copy: a rerun writes it again, as vLLM does after a rejected draft. State
that a step advances is saved, and put back before each rerun.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from vllm.v1.kv_cache_interface import MambaSpec

from cgcheck.engine import older_vllm
from cgcheck.engine.tensors import as_floats, row_errors

_SHARE_OF_FREE_MEMORY = 0.5


class _Layer(NamedTuple):
    name: str
    group: int
    recurrent: bool
    by_token: bool


class SavedState:
    def __init__(self, places: list[tuple[torch.Tensor, torch.Tensor]], device: Any) -> None:
        """Each place is a cache and its pages. The copies go to `device`."""
        self._saved = [(cache, pages, cache[pages].to(device)) for cache, pages in places]

    def restore(self) -> None:
        for cache, pages, values in self._saved:
            cache[pages] = values.to(cache.device)


class Caches:
    def __init__(self, runner: Any) -> None:
        self._runner, self._groups = runner, runner.kv_cache_config.kv_cache_groups
        self._modules = runner.compilation_config.static_forward_context
        self._of_drafter = set(getattr(runner.speculator, "draft_attn_layer_names", ()))
        self._layers = []
        for number, group in enumerate(self._groups):
            for name, spec in older_vllm.layer_specs(group).items():
                recurrent = isinstance(spec, MambaSpec)
                by_token = not recurrent and getattr(group, "uses_slot_mapping", True)
                if name in self._modules:
                    self._layers.append(_Layer(name, number, recurrent, by_token))

    def save(self, batch: Any | None, of_drafter: bool, may_spill: bool) -> SavedState | None:
        """None if the GPU has no room, unless the copy `may_spill` into the host's memory."""
        layers = [x for x in self._own(of_drafter) if batch is not None and not x.by_token]
        pages = {
            x.group: self._state_pages(x, batch) for x in {x.group: x for x in layers}.values()
        }
        places = [(cache, pages[x.group]) for x in layers for cache in self._tensors(x)]
        size, device = sum(cache[0].nbytes * len(own) for cache, own in places), self._runner.device
        if size and device.type != "cpu":
            fits = size <= _SHARE_OF_FREE_MEMORY * torch.accelerator.get_memory_info()[0]
            if not (fits or may_spill):
                return None
            device = device if fits else "cpu"
        return SavedState(places, device)

    def written(self, row: int, request: int) -> list[list[torch.Tensor]]:
        """For each of the model's layers, the pages that a row of the latest step has written."""
        state, found = self._runner.execute_model_state, []
        for layer in self._own(of_drafter=False):
            if layer.by_token:
                slot = state.slot_mappings_by_layer[layer.name][row : row + 1].clamp(min=0)
                pages = slot // self._runner.kernel_block_sizes[layer.group]
            else:
                pages = self._state_pages(layer, state.input_batch, request)
            dtype = self._runner.model_config.dtype
            found.append([as_floats(cache[pages], dtype).float() for cache in self._tensors(layer)])
        return found

    def first_wrong_layer(
        self, one: list[list[torch.Tensor]], other: list[list[torch.Tensor]], least: float
    ) -> str:
        """Of two results of `written`. It is the last layer if all of them agree."""
        found = []
        for layer, own, others in zip(self._own(of_drafter=False), one, other, strict=True):
            if named := re.match(r"(.*?)\b(\d+)\b", layer.name):
                differs = any(_error(*pair) > least for pair in zip(own, others, strict=True))
                # A layer caches what the one before it has put out. A state is also its own work.
                number = max(0, int(named[2]) - (differs and not layer.recurrent))
                found.append((not differs, number if differs else -number, f"{named[1]}{number}"))
        return min(found)[-1] if found else ""

    def _own(self, of_drafter: bool) -> Iterator[_Layer]:
        return (x for x in self._layers if (x.name in self._of_drafter) == of_drafter)

    def _tensors(self, layer: _Layer) -> list[torch.Tensor]:
        """Each has a page in each row."""
        cache = self._modules[layer.name].kv_cache
        parts = cache if isinstance(cache, tuple | list) else [cache]
        return [part for part in parts if part is not None and part.numel()]

    def _state_pages(self, layer: _Layer, batch: Any, request: int | None = None) -> torch.Tensor:
        """Earlier blocks of a recurrent state may have gone to other requests."""
        runner, size = self._runner, older_vllm.block_size(self._groups[layer.group])
        counts = runner.block_tables.num_blocks.np[layer.group, batch.idx_mapping_np]
        # While steps overlap, the host does not know yet how many drafts were rejected.
        starts = batch.num_computed_tokens_np - 1 - runner.vllm_config.num_speculative_tokens
        firsts = starts.clip(min=0) // size * layer.recurrent
        columns = numpy.arange(counts.max())
        wanted = (columns >= firsts[:, None]) & (columns < counts[:, None])
        if request is not None:
            wanted &= (numpy.arange(len(counts)) == request)[:, None]
        table = runner.block_tables.input_block_tables[layer.group]
        blocks = table[tuple(torch.from_numpy(each) for each in wanted.nonzero())].long()
        split = size // runner.kernel_block_sizes[layer.group]
        pages: torch.Tensor = blocks[:, None] * split + torch.arange(split, device=blocks.device)
        return pages.flatten()


def _error(one: torch.Tensor, other: torch.Tensor) -> float:
    """Most of a page holds other tokens, so only the elements that differ count."""
    changed = (one != other) & ~(one.isnan() & other.isnan())
    return float(row_errors(one[changed], other[changed])) if changed.any() else 0
