"""How many engines fit on this machine, and on which of its GPUs."""

import itertools
import statistics
from collections.abc import Sequence

from cgcheck.planning.gpus import Gpu
from cgcheck.process.resources import GIB, free_host_bytes, usable_cores

GPU_BYTES_AN_ENGINE = 4 * GIB
HOST_BYTES_AN_ENGINE = 3 * GIB
_BYTES_A_CONTEXT, _BYTES_OF_NCCL = 800 << 20, GIB
_GPU_ENGINES_A_CORE = 1.125
"""On a shared GPU, an engine sleeps for part of each step."""


def with_overhead(peak: float, ranks: int) -> int:
    """What a rank takes of its GPU, if PyTorch holds this much."""
    return int(peak) + _BYTES_A_CONTEXT + _BYTES_OF_NCCL * (ranks > 1)


def gpu_slots(gpus: tuple[Gpu, ...], engine_bytes: int = GPU_BYTES_AN_ENGINE) -> list[str]:
    """A GPU for each engine that fits, in an order that spreads the first few evenly."""
    room = {gpu.id: max(gpu.shared_bytes // engine_bytes, gpu.exclusive) for gpu in gpus}
    rounds = range(max(room.values(), default=0))
    spread = [gpu for turn in rounds for gpu, engines in room.items() if turn < engines]
    return spread or [gpu.id for gpu in sorted(gpus, key=lambda gpu: -gpu.free_bytes)[:1]]


def first_gpu(gpus: tuple[Gpu, ...]) -> str | None:
    return next(iter(gpu_slots(gpus)), None)


def gpus_of_worker(gpus: tuple[Gpu, ...], engine_bytes: int, worker: int) -> list[str]:
    """Its own comes first. Further ranks take the next ones, which have room for them."""
    slots = gpu_slots(gpus, engine_bytes)
    first = worker % max(1, len(slots))
    return list(dict.fromkeys(slots[first:] + slots[:first]))


def engines_that_fit(
    gpus: tuple[Gpu, ...],
    engine_bytes: int = GPU_BYTES_AN_ENGINE,
    ranks: Sequence[int] = (),
    queued: bool = False,
) -> int:
    """`ranks` are those of each engine. Memory must do even if the largest run side by side.

    That of a GPU need not if engines are `queued` for it.
    """
    busy = usable_cores() * (_GPU_ENGINES_A_CORE if gpus else 1) / statistics.mean(ranks or [1])
    unified = any(gpu.unified for gpu in gpus)
    room = free_host_bytes() // (HOST_BYTES_AN_ENGINE + engine_bytes * unified)
    if gpus and queued:
        busy = min(busy, len(gpu_slots(gpus, engine_bytes)) + len(gpus))
    elif gpus:
        room = min(room, len(gpu_slots(gpus, engine_bytes)))
    largest_first = itertools.chain(sorted(ranks, reverse=True), [min(ranks, default=1)] * room)
    return max(1, min(int(busy), sum(used <= room for used in itertools.accumulate(largest_first))))
