"""The most memory that a command takes, as what the machine has less of. So it should be idle."""

import contextlib
import subprocess
from typing import NamedTuple

import psutil

from cgcheck.planning.gpus import visible_gpus

_SECONDS_BETWEEN_LOOKS = 0.5


class Memory(NamedTuple):
    host_bytes: int
    gpu_bytes: int


def peak_until_the_end(process: "subprocess.Popen[bytes]") -> Memory:
    """Call it as soon as the process has been started."""
    free = [_free()]
    while process.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_BETWEEN_LOOKS)
        free.append(_free())
    return Memory(*(each[0] - min(each) for each in zip(*free, strict=True)))


def _free() -> Memory:
    return Memory(psutil.virtual_memory().available, sum(gpu.free_bytes for gpu in visible_gpus()))
