"""Tells a child that compiles from one that hangs."""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from cgcheck.process.messages import STACK_SIGNAL
from cgcheck.process.resources import read

_COMPILERS = re.compile(
    r"/flashinfer/jit/|/triton/(compiler/|runtime/build)|/torch/_inductor/compile_fx"
    r"|/torch/_dynamo/convert_frame|/torch/utils/cpp_extension|/build_locks\.py"
    r"|/cutlass/base_dsl/|/tilelang/(cache|engine)/"
)
"""Their Python files."""
_GPU_CALLS = re.compile(
    r"/cutlass/base_dsl/(jit_executor\.py|runtime/)|:(_init_handles|load_kernel|synchronize)$"
)
"""Where compilers load, launch or time a built kernel. That waits for ever behind a hung one."""
_FRAME = re.compile(r'File "(.*)", line \S+ in (.*)')
PROGRAMS = ("nvcc", "ptxas", "ninja")
_IN_THE_PROCESS = ("libnvidia-ptxjitcompiler", "libnvrtc")
_SECONDS_FOR_A_STACK, _LOOKS = 0.5, 6
_MINOR_FAULTS = 7
"""Their place in /proc/PID/stat, behind the name."""
_LEAST_NEW_PAGES = 64


def is_compiling(frames: Iterable[tuple[str, str]]) -> bool:
    """Whether a stack is in a compiler. Each frame, innermost first, is a file and a function."""
    for place in map(":".join, frames):
        if _GPU_CALLS.search(place):
            return False
        if _COMPILERS.search(place):
            return True
    return False


def compiles_in_silence(pid: int, log: Path) -> bool:
    """A compiler that keeps the GIL, or that C++ has called, lets the child say nothing."""
    with contextlib.suppress(psutil.Error, OSError):
        process, known = psutil.Process(pid), log.stat().st_size
        os.kill(pid, STACK_SIGNAL)
        time.sleep(_SECONDS_FOR_A_STACK)
        with log.open(errors="replace") as file:
            file.seek(known)
            if is_compiling(_FRAME.findall(file.read().rpartition("most recent call first")[2])):
                return True
        if any(child.name() in PROGRAMS for child in process.children(recursive=True)):
            return True
        loaded = read(Path(f"/proc/{pid}/maps"))
        return any(library in loaded for library in _IN_THE_PROCESS) and _allocates(pid)
    return False


def _allocates(pid: int) -> bool:
    """The driver compiles PTX inside a launch, and touches new memory as no wait for a GPU does."""

    def pages() -> int:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[_MINOR_FAULTS])

    first = pages()
    for _ in range(_LOOKS):
        time.sleep(_SECONDS_FOR_A_STACK)
        if pages() - first >= _LEAST_NEW_PAGES:
            return True
    return False
