"""Puts the KV cache into a known state that no request has a use for."""

from typing import Any

import numpy
import torch

from cgcheck.core.errors import BrokenRun
from cgcheck.engine.tensors import as_floats, as_words

_PERIOD = 127
"""After this many blocks the noise repeats, since copying it is many times as fast as drawing."""


class CacheReset:
    def __init__(self, layers: list[torch.Tensor], manager: Any, dtype: torch.dtype) -> None:
        views = {(t.data_ptr(), t.shape, t.stride(), t.dtype): t for t in layers}
        self._layers = [as_floats(layer, dtype) for layer in views.values()]
        self._manager, self._free = manager, numpy.empty(0, object)
        blocks = manager.block_pool.blocks
        self.reserved = [block.block_id for block in blocks if block.ref_cnt and not block.is_null]
        """Blocks that vLLM holds for all requests, such as those of learned attention sinks."""
        self._kept = [
            (rows, rows.clone())
            for layer in self._layers
            for rows in (layer[:1], *_rows_of(layer, self.reserved, len(blocks)))
        ]

    def reset(self, seed: int) -> None:
        """The outcome depends on the seed alone, not on the scenarios that came before."""
        if self._layers:  # An encoder has no cache.
            self._scramble(seed)
            self._scatter(seed)

    @torch.inference_mode()
    def _scramble(self, seed: int) -> None:
        """Fills it as long-gone requests would have.

        Zeros would hide a read beyond a request's end, and the last pass's keys a missing write.
        The null block and reserved blocks get back what the start left there, so no case inherits
        another's fault.
        """
        seeded = torch.Generator(self._layers[0].device).manual_seed(seed)
        for layer in self._layers:
            noise = torch.randn(layer[:_PERIOD].shape, generator=seeded, device=layer.device)
            words = as_words(layer)
            drawn, rest = noise.to(layer.dtype).view(words.dtype), len(layer) % len(noise)
            words[rest:].unflatten(0, (-1, len(drawn))).copy_(drawn)
            words[:rest] = drawn[len(drawn) - rest :]
        # The layers of different cache groups share their memory.
        for rows, at_the_start in self._kept:
            rows.copy_(at_the_start)

    def _scatter(self, seed: int) -> None:
        if self._manager.enable_caching and not self._manager.reset_prefix_cache():
            raise BrokenRun("the last scenario has left blocks in use")
        queue = self._manager.block_pool.free_block_queue
        if len(self._free) != queue.num_free_blocks:
            free = sorted(queue.get_all_free_blocks(), key=lambda block: block.block_id)
            self._free = numpy.fromiter(free, object)
        queue.__init__([])  # Taking the blocks out would cost more than putting them back.
        queue.append_n(numpy.random.RandomState(seed % 2**32).permutation(self._free).tolist())


def _rows_of(layer: torch.Tensor, blocks: list[int], total: int) -> list[torch.Tensor]:
    pages = len(layer) // total
    return [layer[block * pages : (block + 1) * pages] for block in blocks]
