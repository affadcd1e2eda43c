"""What a graph was captured with. Its tensors are not kept, as that could hide a fault."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch

from cgcheck.core.evidence import FreedMemory, TensorField
from cgcheck.engine.observe.live.probes import Probes
from cgcheck.engine.observe.observer import Pass
from cgcheck.engine.observe.snapshot import Key, Snapshot, compare, readers
from cgcheck.graphs import Block, Launch, Reader
from cgcheck.graphs.memory import BlockIndex, blocks_held

_NO_TENSOR = torch.empty(0, device="meta")


class Capture:
    """The pieces of a piecewise graph share one."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._views = {key: held._replace(tensor=_NO_TENSOR) for key, held in snapshot.items()}
        self._read_by: defaultdict[Key, list[Reader]] = defaultdict(list)
        self._held: dict[Block, Reader] = {}
        self._probes: Probes | None = None
        self._freed: list[FreedMemory] = []

    def add(self, launches: Sequence[Launch], snapshot: Snapshot, blocks: list[Block]) -> None:
        # A forward may attach its own results to the metadata, and the graph makes those anew.
        pool = BlockIndex(block for block in blocks if block.pooled)
        given = {key: held for key, held in snapshot.items() if not pool.holds(held.view.address)}
        for key, holders in readers(given, launches).items():
            if sure := [reader for reader in holders if not reader.doubtful]:
                self._read_by[key] = list(dict.fromkeys([*self._read_by[key], *sure]))
        held = blocks_held(launches, blocks)
        self._held = {block: user for block, user in held.items() if not user.doubtful} | self._held

    def look_for_frees(self, blocks: Collection[Block]) -> None:
        """They count only at the next replay, since an engine that ends frees everything."""
        for block in [block for block in self._held if block not in blocks]:
            self._freed.append(FreedMemory(block.address, block.size, *self._held.pop(block)))

    def newly_freed(self) -> tuple[FreedMemory, ...]:
        return tuple(self._freed.pop() for _ in range(len(self._freed))) if self._freed else ()

    def changed_fields(self, built: Pass) -> tuple[TensorField, ...]:
        """Empty while all is as at the last replay. A graph may also build its own metadata."""
        if not built.roots or (self._probes and self._probes.hold(built)):
            return ()
        live = built.snapshot()
        views = {key: held for key, held in self._views.items() if key[0] in built.roots}
        fields = [field for field in compare(views, self._read_by, live) if field.read_by]
        self._probes = Probes(built, live, dict.fromkeys(self._holders(live)))
        # Whether the runner keeps the same values at the old address, only the GPU knows.
        return tuple(field for field in fields if not field.still_passed)

    def _holders(self, live: Snapshot) -> Iterator[Key]:
        """The tensors that are now where the graph reads. One that has left has been reported."""
        for key in self._read_by:
            address = self._views[key].view.address
            there = [name for name, held in live.items() if held.view.address <= address < held.end]
            yield from [key] if key in there else there[:1]
