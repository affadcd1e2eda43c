"""A step's tensors as they were built, and their comparison with those of a capture."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from cgcheck.core.evidence import TensorField, View
from cgcheck.engine.observe.walk import reachable_tensors
from cgcheck.graphs import Launch, Reader

Key = tuple[str, str]
"""The layer, and the path within its metadata."""


class Held(NamedTuple):
    """Holding the memory keeps a later tensor from getting its address, and hiding a move."""

    view: View
    tensor: torch.Tensor
    end: int


Snapshot = dict[Key, Held]


def take_snapshot(roots: Mapping[str, object]) -> Snapshot:
    snapshot = {}
    for layer, root in roots.items():
        for name, tensor in reachable_tensors(root).items():
            if tensor.layout != torch.strided or tensor.is_meta:
                continue
            dtype = str(tensor.dtype).removeprefix("torch.")
            view = View(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype)
            last = sum((n - 1) * step for n, step in zip(view.shape, view.stride, strict=True))
            size = (last + 1) * tensor.element_size() if tensor.numel() else 0
            # Detached, so that it keeps this memory even if the original is pointed elsewhere.
            snapshot[layer, name] = Held(view, tensor.detach(), view.address + size)
    return snapshot


def readers(snapshot: Snapshot, launches: Iterable[Launch]) -> dict[Key, list[Reader]]:
    """Which launches hold an address anywhere inside each tensor."""
    holders: defaultdict[int, list[Launch]] = defaultdict(list)
    for launch in launches:
        for address in launch.addresses:
            holders[address].append(launch)
    addresses = sorted(holders)
    found = {}
    for key, (view, tensor, end) in snapshot.items():
        inside = addresses[
            bisect.bisect_left(addresses, view.address) : bisect.bisect_left(addresses, end)
        ]
        found[key] = [
            launch.reader(address)
            for address in inside
            for launch in holders[address]
            if launch.reaches_pageable_memory or not tensor.is_cpu or tensor.is_pinned()
        ]
    return found


def compare(
    captured: Snapshot, read_by: Mapping[Key, list[Reader]], live: Snapshot
) -> list[TensorField]:
    fields = []
    for key in {**captured, **live}:
        old, new = captured.get(key), live.get(key)
        holders = read_by.get(key, [])
        sure = [reader for reader in holders if not reader.doubtful]
        names = tuple(dict.fromkeys(reader.name for reader in sure or holders))
        passed = equal = False
        if old and names and not (new and new.view.address == old.view.address):
            passed = any(h.view.address <= old.view.address < h.end for h in live.values())
            equal = passed and new is not None and _same_values(old.tensor, new.tensor)
        views = (old.view if old else None, new.view if new else None)
        fields.append(TensorField(*key, *views, names, passed, equal, bool(holders and not sure)))
    return fields


def _same_values(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.dtype == new.dtype and old.device == new.device and torch.equal(old, new)
