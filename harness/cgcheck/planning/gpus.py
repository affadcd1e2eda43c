"""Which GPUs this machine has. Asks NVML, which starts no CUDA."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml
from msgspec import Struct

from cgcheck.core.errors import BrokenRun
from cgcheck.process.resources import free_host_bytes, read

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_AMD_COMPUTE = Path("/dev/kfd")


class Gpu(Struct, frozen=True):
    id: str
    """As CUDA_VISIBLE_DEVICES takes it."""
    name: str
    free_bytes: int
    driver: str
    unified: bool = False
    """Its memory is the host's."""
    uuid: str = ""
    exclusive: bool = False
    """Its compute mode is EXCLUSIVE_PROCESS, so it takes one process at a time."""
    closed: str = ""
    """Why its compute mode lets no engine start."""

    @property
    def shared_bytes(self) -> int:
        """The memory in which engines can run side by side."""
        return 0 if self.exclusive else self.free_bytes


def visible_gpus() -> tuple[Gpu, ...]:
    """Empty only if there is no GPU, or the user has hidden them all."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.partition(",")[0].strip() in ("", "-1"):
        return ()
    if not (count := _count()):
        return ()
    names = list(map(str, range(count))) if visible is None else visible.split(",")
    try:
        gpus = tuple(dict.fromkeys(_until_a_wrong_name(names, count)))
    except pynvml.NVMLError as error:
        raise _unusable(f"NVML says: {error}") from None
    if not gpus:
        raise _unusable(f"CUDA_VISIBLE_DEVICES begins with {names[0]!r}, which names no one GPU")
    if all(gpu.closed for gpu in gpus):
        raise _unusable(gpus[0].closed)
    gpus = tuple(gpu for gpu in gpus if not gpu.closed)
    if len(models := sorted({gpu.name for gpu in gpus})) > 1:
        raise BrokenRun(
            f"a run is about one model of GPU, and there are {' and '.join(models)}; "
            "choose with CUDA_VISIBLE_DEVICES"
        )
    return gpus


def newest_cuda() -> tuple[int, int]:
    """That the driver supports. Comes after `visible_gpus`."""
    version = pynvml.nvmlSystemGetCudaDriverVersion()
    return version // 1000, version % 1000 // 10


def _count() -> int:
    try:
        pynvml.nvmlInit()
        count: int = pynvml.nvmlDeviceGetCount()
        cause = "the driver lists no device"
    except pynvml.NVMLError as error:
        count, cause = 0, f"NVML says: {error}"
    if not count and (sign := _sign_of_a_gpu()):
        raise _unusable(f"{sign} exists, but {cause}")
    if not count and _AMD_COMPUTE.exists():
        raise BrokenRun(
            f"{_AMD_COMPUTE} exists, and cgcheck cannot read the graphs of an AMD GPU. "
            "Pass --emulate to check Triton and PyTorch backends on the CPU"
        )
    return count


def _until_a_wrong_name(names: list[str], count: int) -> Iterator[Gpu]:
    """CUDA ignores the rest of its list from there on."""
    found = (_find(name.strip(), count) for name in names)
    return (_describe(*each) for each in itertools.takewhile(bool, found) if each)


def _find(name: str, count: int) -> tuple[str, Any] | None:
    """Its handle, and a name that vLLM takes too: a UUID may be cut short only for CUDA."""
    if name.isdecimal():
        return (name, pynvml.nvmlDeviceGetHandleByIndex(int(name))) if int(name) < count else None
    if name.startswith("MIG-"):
        with contextlib.suppress(pynvml.NVMLError):
            return name, pynvml.nvmlDeviceGetHandleByUUID(name)
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
    handles += [part for whole in handles for part in _slices(whole)]
    by_uuid = {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
    meant = [each for each in by_uuid.items() if name and each[0].startswith(name)]
    return meant[0] if len(meant) == 1 else None


def _slices(handle: Any) -> Iterator[Any]:
    """Those of MIG that this process may use."""
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):
                    yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)


def _describe(name: str, handle: Any) -> Gpu:
    """CUDA gives a process the first slice of a GPU that is split."""
    handle = next(_slices(handle), handle)
    model, driver = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlSystemGetDriverVersion()
    memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    mode = _if_supported(pynvml.nvmlDeviceGetComputeMode, handle)
    exclusive, closed = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, ""
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        closed = f"GPU {name} is in PROHIBITED mode"
    elif exclusive and (users := pynvml.nvmlDeviceGetComputeRunningProcesses(handle)):
        closed = (
            f"GPU {name} is in EXCLUSIVE_PROCESS mode, and process {users[0].pid} has it. cgcheck "
            "never joins another program's MPS server, since a crash would stop its other clients"
        )
    free, uuid = memory.free if memory else free_host_bytes(), pynvml.nvmlDeviceGetUUID(handle)
    return Gpu(name, model, free, driver, not memory, uuid, exclusive, closed)


def _if_supported(query: Callable[[Any], Any], handle: Any) -> Any:
    """Unified memory has no size, and a slice of MIG has no compute mode."""
    try:
        return query(handle)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT):
            return None
        raise


def _sign_of_a_gpu() -> Path | None:
    cards = (
        device
        for device in Path("/sys/bus/pci/devices").glob("*")
        if read(device / "vendor") == _NVIDIA_VENDOR
        and read(device / "class").startswith(_DISPLAY_CLASS)
    )
    return next(Path("/dev").glob("nvidia[0-9]*"), None) or next(cards, None)


def _unusable(cause: str) -> BrokenRun:
    return BrokenRun(f"a GPU is present but unusable: {cause}. Repair it, or pass --emulate")
