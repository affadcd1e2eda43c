"""What a captured graph holds: read from the CUDA driver, or from the emulated tape."""

from typing import NamedTuple


class Launch(NamedTuple):
    """One kernel or copy of a graph, with every value in its arguments that may be an address."""

    name: str
    addresses: frozenset[int]
    reaches_pageable_memory: bool
