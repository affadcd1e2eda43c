"""Finds NaN and infinity in a step's rows, and never waits for the GPU."""

from collections.abc import Iterator

import numpy
import torch

from cgcheck.core.live import LiveBatch

_SLOTS = 1024
"""Many more than there are steps between two looks."""


class RowSums:
    """Each step's sum is copied to the host, where another thread finds it some time later."""

    def __init__(self, pinned: bool) -> None:
        ring = torch.zeros(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=pinned)
        self._slots, self._sums = ring.unbind(), ring.numpy()
        self._batches: list[LiveBatch | None] = [None] * _SLOTS

    def add(self, batch: LiveBatch, rows: torch.Tensor) -> None:
        self._batches[slot := batch.number % _SLOTS] = batch
        self._slots[slot].copy_(rows.sum(dtype=torch.float32), non_blocking=True)

    def not_finite(self) -> Iterator[LiveBatch]:
        """Oldest first, as NaN in a request's cache makes its later steps so too."""
        slots = numpy.flatnonzero(~numpy.isfinite(self._sums))
        self._sums[slots] = 0
        batches = filter(None, (self._batches[slot] for slot in slots))
        return iter(sorted(batches, key=lambda batch: batch.number))
