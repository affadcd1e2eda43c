"""Device memory by address: the allocator's blocks, and tensors over memory that is not theirs."""

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from cgcheck.graphs import Block, Launch, Reader

GRAPH_POOLS: set[tuple[int, ...]] = set()
"""Those that captures have used. Sleep mode has others, whose free segments are unmapped."""
_DEFAULT_POOL = (0, 0)
_MOST_SPARE_BYTES = 1 << 30


class Allocator:
    """Listing its blocks takes a millisecond, so the reruns of a step share one list."""

    def __init__(self, blocks: Callable[[], list[Block]], releases: Callable[[], object]) -> None:
        """What `releases` returns changes whenever memory goes back to the device."""
        self._blocks, self._releases = blocks, releases
        self._free_pool: list[Block] | None = None
        self._listed_at: object = None

    def blocks(self) -> list[Block]:
        blocks = self._blocks()
        self._free_pool = [block for block in blocks if block.pooled and not block.live]
        self._listed_at = self._releases()
        return blocks

    def free_pool(self) -> list[Block]:
        if self._free_pool is None or self._listed_at != self._releases():
            self.blocks()
        return self._free_pool or []

    def spare(self) -> list[Block]:
        return [block for block in self.blocks() if block.spare]

    def pool_was_used(self) -> None:
        """Only a capture takes memory from the graphs' pool."""
        self._free_pool = None


def cuda_allocator() -> Allocator:
    return Allocator(
        lambda: segment_blocks(torch.cuda.memory_snapshot(), GRAPH_POOLS),
        lambda: torch.cuda.memory_stats_as_nested_dict()["num_device_free"],
    )


def release_spare_memory() -> None:
    """PyTorch keeps what it has freed, and the engines beside this one would go short."""
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MOST_SPARE_BYTES:
        torch.cuda.empty_cache()


def segment_blocks(
    segments: Iterable[Mapping[str, Any]], graph_pools: Collection[tuple[int, ...]]
) -> list[Block]:
    """The size of a live block is what was asked for, which tells most owners of it apart."""
    blocks = []
    for segment in segments:
        address, pool = segment["address"], tuple(segment["segment_pool_id"])
        for block in segment["blocks"]:
            live = block["state"] == "active_allocated"
            spare = block["state"] == "inactive" and pool == _DEFAULT_POOL
            size = block["requested_size" if live else "size"]
            blocks.append(Block(address, size, pool in graph_pools, live, spare))
            address += block["size"]
    return blocks


def host_blocks(name: Literal["heap", "stack"]) -> list[Block]:
    """Their addresses are left in the unset bytes of many arguments."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    spans = (line.split()[0].split("-") for line in lines if line.endswith(f"[{name}]"))
    return [Block(int(a, 16), int(b, 16) - int(a, 16), pooled=False, live=True) for a, b in spans]


class BlockIndex:
    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = sorted(blocks)
        self._starts = [block.address for block in self._blocks]

    def find(self, address: int) -> Block | None:
        index = bisect.bisect_right(self._starts, address) - 1
        if index >= 0 and address < self._starts[index] + self._blocks[index].size:
            return self._blocks[index]
        return None

    def holds(self, address: int) -> bool:
        return self.find(address) is not None


def blocks_held(launches: Sequence[Launch], blocks: Iterable[Block]) -> dict[Block, Reader]:
    """The allocations that someone else must keep for the graph, each with its surest user."""
    index = BlockIndex(block for block in blocks if block.live and not block.pooled)
    held: dict[Block, Reader] = {}
    for launch in launches:
        for address in sorted(launch.addresses):
            if (block := index.find(address)) and (block not in held or held[block].doubtful):
                held[block] = launch.reader(address)
    return held


def borrowed(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """It neither keeps the memory nor counts as a user of it."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    return storage  # type: ignore[no-any-return]


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
