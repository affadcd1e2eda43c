"""Which GPUs this machine has and how many engines fit. Asks NVML, which starts no CUDA."""

import itertools
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

import psutil
import pynvml
from msgspec import Struct

from harness.core.errors import BrokenRun

GIB = 1 << 30
GPU_BYTES_AN_ENGINE = 4 * GIB
HOST_BYTES_AN_ENGINE = 3 * GIB
_GPU_ENGINES_A_CORE = 1.25
"""On a shared GPU, an engine sleeps for part of each step."""
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


class Gpu(Struct, frozen=True):
    id: str
    """As CUDA_VISIBLE_DEVICES takes it."""
    name: str
    free_bytes: int
    driver: str


def visible_gpus() -> tuple[Gpu, ...]:
    """Empty only if there is no GPU, or the user has hidden them all."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return ()
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if sign := _sign_of_a_gpu():
            raise _unusable(f"{sign} exists, but NVML says: {error}") from None
        return ()
    if count == 0 and (sign := _sign_of_a_gpu()):
        raise _unusable(f"{sign} exists, but the driver lists no device")
    names = visible.split(",") if visible and count else map(str, range(count))
    gpus = tuple(_describe(name.strip()) for name in names)
    if len(models := sorted({gpu.name for gpu in gpus})) > 1:
        raise BrokenRun(
            f"a run is about one model of GPU, and there are {' and '.join(models)}; "
            "choose with CUDA_VISIBLE_DEVICES"
        )
    return gpus


def gpu_slots(gpus: tuple[Gpu, ...], engine_bytes: int = GPU_BYTES_AN_ENGINE) -> list[str]:
    """A GPU for each engine that fits, in an order that spreads the first few evenly."""
    room = {gpu.id: gpu.free_bytes // engine_bytes for gpu in gpus}
    rounds = range(max(room.values(), default=0))
    spread = [gpu for turn in rounds for gpu, engines in room.items() if turn < engines]
    return spread or [gpu.id for gpu in sorted(gpus, key=lambda gpu: -gpu.free_bytes)[:1]]


def gpus_of_worker(gpus: tuple[Gpu, ...], engine_bytes: int, worker: int) -> list[str]:
    """Its own comes first. Further ranks take the next ones, which have room for them."""
    slots = gpu_slots(gpus, engine_bytes)
    first = worker % max(1, len(slots))
    return list(dict.fromkeys(slots[first:] + slots[:first]))


def engines_that_fit(
    gpus: tuple[Gpu, ...], engine_bytes: int = GPU_BYTES_AN_ENGINE, ranks: Sequence[int] = ()
) -> int:
    """`ranks` are those of each engine. Memory must do even if the largest run side by side."""
    cores = len(os.sched_getaffinity(0))
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    if quota.isdigit():
        cores = min(cores, round(int(quota) / int(period)))
    busy = cores * (_GPU_ENGINES_A_CORE if gpus else 1) / statistics.mean(ranks or [1])
    room = _free_host_bytes() // HOST_BYTES_AN_ENGINE
    if gpus:
        room = min(room, len(gpu_slots(gpus, engine_bytes)))
    largest_first = itertools.chain(sorted(ranks, reverse=True), [min(ranks, default=1)] * room)
    return max(1, min(int(busy), sum(used <= room for used in itertools.accumulate(largest_first))))


def _free_host_bytes() -> int:
    free: int = psutil.virtual_memory().available
    container = _read("/sys/fs/cgroup/memory.max")
    return min(free, int(container)) if container.isdigit() else free


def _describe(name: str) -> Gpu:
    try:
        if name.isdigit():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        free = pynvml.nvmlDeviceGetMemoryInfo(handle).free
        driver = pynvml.nvmlSystemGetDriverVersion()
        return Gpu(name, pynvml.nvmlDeviceGetName(handle), free, driver)
    except pynvml.NVMLError as error:
        raise _unusable(f"NVML cannot open GPU {name!r}: {error}") from None


def _sign_of_a_gpu() -> Path | None:
    cards = (
        device
        for device in Path("/sys/bus/pci/devices").glob("*")
        if _read(device / "vendor") == _NVIDIA_VENDOR
        and _read(device / "class").startswith(_DISPLAY_CLASS)
    )
    return next(Path("/dev").glob("nvidia[0-9]*"), None) or next(cards, None)


def _read(path: Path | str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _unusable(cause: str) -> BrokenRun:
    return BrokenRun(f"a GPU is present but unusable: {cause}. Repair it, or pass --emulate")
