"""Which slots a step may read and write.

The cache manager's blocks say so, not the runner's tables, which are under test.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch

from harness.engine.deep.layers import NULL_BLOCK, Layer
from harness.evidence import Place
from harness.scenario import Query

Blocks = Mapping[int, Sequence[Sequence[int]]]
"""For each live request, its blocks in each cache group."""
_Span = tuple[Query, int, int | None]


class Claims:
    def __init__(self, queries: Sequence[Query], scheduled: Any, blocks: Blocks, drafts: int):
        self._queries, self._blocks, self._drafts = queries, blocks, drafts
        copies = [copy.dst_block_id for copy in scheduled.kv_cache_block_copies or ()]
        self.open_blocks = [NULL_BLOCK, *(scheduled.new_block_ids_to_zero or ()), *copies]
        """vLLM may write all of these."""
        self._found: dict[object, torch.Tensor] = {}

    def own(self, layer: Layer) -> torch.Tensor:
        """A drafter writes the step's tokens, the next one, and its drafts."""
        ahead = 1 + self._drafts if layer.of_drafter else 0
        return self._slots("own", layer, ((q, q.start, q.end + ahead) for q in self._queries))

    def context(self, layer: Layer) -> torch.Tensor:
        return self._slots("context", layer, ((q, 0, q.start) for q in self._queries if q.start))

    def held(self, layer: Layer) -> torch.Tensor:
        """All slots of the blocks of the step's requests."""
        return self._slots("held", layer, ((q, 0, None) for q in self._queries))

    def place(self, layer: Layer, slot: int) -> Place:
        block, offset = divmod(slot, layer.per_block)
        for request, groups in self._blocks.items():
            if block in (table := groups[layer.group]):
                token = table.index(block) * layer.per_block + offset
                return Place(layer.name, block, request, token if layer.by_token else None)
        return Place(layer.name, block)

    def _slots(self, name: str, layer: Layer, spans: Iterable[_Span]) -> torch.Tensor:
        key = name, layer.group, layer.per_block, layer.by_token, layer.of_drafter
        if key not in self._found:
            parts = [layer.host_slots([])]
            for query, start, end in spans:
                slots = layer.host_slots(self._blocks[query.request][layer.group])
                parts.append(slots[start:end] if layer.by_token else slots)
            slots = numpy.concatenate(parts)
            kept = slots[slots // layer.per_block != NULL_BLOCK]
            self._found[key] = layer.upload(torch.from_numpy(kept))
        return self._found[key]
