"""Which slots a step may read and write.

The cache manager's blocks say so, not the runner's tables, which are under test.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy

from cgcheck.core.evidence import CachePosition
from cgcheck.core.step import Query
from cgcheck.engine.inspect.cache_layers import NULL_BLOCK, Layer, Slots

Blocks = Mapping[int, Sequence[Sequence[int]]]
"""For each live request, its blocks in each cache group."""
_Span = tuple[Query, int, int | None]


class AllowedWrites:
    def __init__(
        self,
        queries: Sequence[Query],
        scheduled: Any,
        blocks: Blocks,
        drafts: int,
        hits: Mapping[int, int] = {},
        reserved: Sequence[int] = (),
        loaded: Sequence[int] = (),
        lookahead: int = 1,
    ) -> None:
        """`hits` has the length of each prefix-cache hit whose end vLLM computes again.

        Every request may read the `reserved` blocks. A KV connector writes the `loaded` ones.
        """
        self._reserved, self._rewritten = reserved, lookahead - 1
        self.queries, self._blocks, self._drafts, self._hits = queries, blocks, drafts, hits
        copies = [copy.dst_block_id for copy in scheduled.kv_cache_block_copies or ()]
        zeroed = scheduled.new_block_ids_to_zero or ()
        self._open_blocks = [NULL_BLOCK, *zeroed, *copies, *loaded]
        self._checkpoints = getattr(scheduled, "mamba_prefill_checkpoints", None) or {}
        self._found: dict[object, Slots] = {}

    def own(self, layer: Layer) -> Slots:
        """A drafter writes the step's tokens, the next one, and its drafts.

        Multi-module MTP has cached the last tokens before a step from its own drafts, and writes
        them again as those are verified. A compressed slot belongs to the step that has its last
        token. A recurrent state whose block has ended before the step belongs to the prefix cache.
        A prefill may also save one for that cache, in a block that its request does not hold.
        """
        ahead = 1 + self._drafts if layer.of_drafter else 0
        writing = (query for query in self.queries if not (layer.of_audio and query.start))
        behind = self._rewritten if layer.of_drafter else 0
        spans = (
            (q, max(0, self._cached(layer, q) - (behind if q.drafts else 0)), q.end + ahead)
            for q in writing
        )
        saved = [block for _, block in self._checkpoints.get(layer.group, {}).values()]
        return self._spanned("own", layer, spans, saved)

    def writable(self, layer: Layer) -> Slots:
        """The step's own slots, and the blocks that vLLM zeroes, copies or loads."""

        def numbers() -> Any:
            return numpy.concatenate([self.own(layer).numbers, layer.slots_of(self._open_blocks)])

        return self._slots("writable", layer, numbers)

    def context(self, layer: Layer) -> Slots:
        spans = ((q, 0, self._cached(layer, q)) for q in self.queries if q.start)
        return self._spanned("context", layer, spans, self._reserved)

    def held(self, layer: Layer) -> Slots:
        """All slots of the blocks of the step's requests."""
        return self._spanned("held", layer, ((q, 0, None) for q in self.queries))

    def position(self, layer: Layer, slot: int) -> CachePosition:
        block, offset = divmod(slot, layer.per_block)
        for request, groups in self._blocks.items():
            if block in (table := groups[layer.group]):
                kept = table.index(block) * layer.per_block + offset
                token = layer.share.token(kept) * layer.tokens_a_slot
                return CachePosition(layer.name, block, request, token if layer.by_token else None)
        return CachePosition(layer.name, block)

    def _cached(self, layer: Layer, query: Query) -> int:
        """How many of the request's tokens the layer holds before the step."""
        hit = self._hits.get(query.request, 0) if layer.cacheable else 0
        return max(query.start, min(hit, query.end))

    def _slots(self, name: str, layer: Layer, numbers: Callable[[], Any]) -> Slots:
        key = name, layer.group, layer.per_block, layer.per_page, layer.by_token, layer.of_drafter
        if key not in self._found:
            self._found[key] = layer.slots(numbers())
        return self._found[key]

    def _spanned(
        self, name: str, layer: Layer, spans: Iterable[_Span], whole: Sequence[int] = ()
    ) -> Slots:
        def numbers() -> Any:
            blocks, bounds = list(whole), [(0, len(whole) * layer.per_block)]
            for query, start, end in spans:
                first = len(blocks) * layer.per_block
                blocks += self._blocks[query.request][layer.group]
                room = range(first, len(blocks) * layer.per_block)
                size, among = layer.tokens_a_slot, layer.share.among
                own = slice(among(start // size), end and among(end // size))
                part = room[own] if layer.by_token else room[own.start * layer.recurrent :]
                bounds.append((part.start, len(part)))
            return _slots_in(blocks, bounds, layer.per_block)

        return self._slots(name, layer, numbers)


def _slots_in(blocks: list[int], bounds: list[tuple[int, int]], per_block: int) -> Any:
    """A bound is a start and a length, in the blocks laid end to end. Null blocks are left out."""
    starts, lengths = numpy.array(bounds, dtype=numpy.int64).reshape(-1, 2).T
    places = numpy.arange(lengths.sum()) + (starts + lengths - lengths.cumsum()).repeat(lengths)
    indexes, offsets = numpy.divmod(places, per_block)
    owners = numpy.array(blocks, dtype=numpy.int64)[indexes]
    return (owners * per_block + offsets)[owners != NULL_BLOCK]
