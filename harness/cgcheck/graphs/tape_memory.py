"""The emulated allocator. A tape keeps its memory valid, and still knows when the owner lets go."""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cgcheck.graphs import Block
from cgcheck.graphs.memory import Allocator, borrowed

_pooled = WeakIdKeyDictionary()
"""For each device storage that a tape has met, whether it was made during a capture."""
_derived_from_host = WeakIdKeyDictionary()


def on_host(tensor: torch.Tensor) -> bool:
    """All tensors are on the CPU here. vLLM's host tensors share their memory with NumPy."""
    storage = tensor.untyped_storage()
    return not storage.resizable() or storage in _derived_from_host


def note_result(tensor: torch.Tensor, of_host_tensors: bool) -> None:
    (_derived_from_host if of_host_tensors else _pooled)[tensor.untyped_storage()] = True


def stand_in(tensor: torch.Tensor, kept: list[torch.UntypedStorage]) -> torch.Tensor:
    """A tensor over the same memory, with sizes and strides of its own. `kept` gets the storage."""
    kept.append(storage := tensor.untyped_storage())
    if not on_host(tensor):
        _pooled.setdefault(storage, False)
    memory = borrowed(storage.data_ptr(), storage.nbytes(), tensor.device)
    empty = torch.empty(0, dtype=tensor.dtype)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def tape_allocator() -> Allocator:
    """Its memory goes back at once, so no list is used twice."""
    return Allocator(tape_blocks, object)


def tape_blocks() -> list[Block]:
    """The one user that a freed storage has left is the Python object that the tapes share."""
    return [
        Block(s.data_ptr(), s.nbytes(), pooled, torch._C._storage_Use_Count(s._cdata) > 1)
        for s, pooled in list(_pooled.items())
        if s.nbytes()
    ]
