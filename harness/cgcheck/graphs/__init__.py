"""What a captured graph holds: read from the CUDA driver, or from the emulated tape."""

from collections.abc import Mapping
from typing import NamedTuple


class Launch(NamedTuple):
    """One kernel or copy of a graph, with every value in its arguments that may be an address."""

    name: str
    addresses: frozenset[int]
    reaches_pageable_memory: bool
    frozen: Mapping[str, str | bytes]
    """Its grid and host values by name: as text where the type is known, and else as bytes."""
    doubtful: frozenset[int] = frozenset()
    """Those of `addresses` that are only in a struct with unset bytes, and may be leftovers."""
    readable: bool = True
    """Without that, it may hold any address."""

    def reader(self, address: int) -> "Reader":
        return Reader(self.name, address in self.doubtful)


class Reader(NamedTuple):
    """A launch that holds an address."""

    name: str
    doubtful: bool


class Block(NamedTuple):
    """A piece of device memory, as the allocator sees it."""

    address: int
    size: int
    pooled: bool
    """It belongs to the graphs' own pool, where their intermediates live."""
    live: bool
    spare: bool = False
    """It is free, and the next tensor of an eager forward may get it."""
