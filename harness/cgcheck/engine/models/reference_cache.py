"""Rows of the reference that one engine has computed, kept for the others of the run."""

import contextlib
import hashlib
import math
import os
import shutil
import time
from pathlib import Path

import msgspec
import numpy
import torch

_MOST_BYTES = 4 << 30
_LEAST_FREE_BYTES = 4 << 30
_SECONDS_BETWEEN_COUNTS = 5


class ReferenceCache:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._used, self._counted_at = 0, -math.inf

    def take(self, recipe: object) -> torch.Tensor | None:
        """`recipe` is all that the rows depend on."""
        place = self._place(recipe)
        return torch.from_numpy(numpy.load(place, mmap_mode="c")) if place.exists() else None

    def put(self, recipe: object, rows: torch.Tensor) -> None:
        """Without room, the others compute them too."""
        place = self._place(recipe)
        if place.exists() or not self._has_room(rows.nbytes):
            return
        draft = self._folder.parent / f"{os.getpid()}.npy"
        with contextlib.suppress(OSError):
            numpy.save(draft, rows.cpu().numpy())
            draft.replace(place)
            self._used += rows.nbytes
        draft.unlink(missing_ok=True)

    def _place(self, recipe: object) -> Path:
        return self._folder / hashlib.sha256(msgspec.msgpack.encode(recipe)).hexdigest()

    def _has_room(self, size: int) -> bool:
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._used = sum(entry.stat().st_size for entry in os.scandir(self._folder))
            self._counted_at = time.monotonic()
        free = shutil.disk_usage(self._folder).free
        return self._used + size <= _MOST_BYTES and free - size >= _LEAST_FREE_BYTES
