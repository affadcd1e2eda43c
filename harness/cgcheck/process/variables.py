"""The environment of a process that runs vLLM: the user's, with what its builds and graphs need."""

import os
import re
import sysconfig

from cgcheck.core.caches import compiler_caches
from cgcheck.core.errors import choose
from cgcheck.process.kept_import import KEEP
from cgcheck.process.mps_keeper import PIPES
from cgcheck.process.resources import GIB, free_host_bytes, usable_cores

ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
ASYNC_ALLOCATOR = re.compile(r"backend\s*:\s*cudaMallocAsync")
_NO_MPS_SERVER = "/proc/no-mps-server"
"""CUDA joins whichever MPS server it finds, where a crash would also stop that server's other
clients. It finds none in a folder that nobody can make."""
_BYTES_A_COMPILER = 3 * GIB
_BUILDS_AT_ONCE = 3
"""FlashInfer builds each module with a ninja of its own, and an engine waits for one at a time."""


def engine_variables() -> dict[str, str]:
    variables = dict(os.environ) | compiler_caches() | {PIPES: _NO_MPS_SERVER}
    # ninja comes as a package, and a shell that has not activated the environment lacks it.
    path = variables.get("PATH", os.defpath).split(os.pathsep)
    if (scripts := sysconfig.get_path("scripts")) not in path:
        variables["PATH"] = os.pathsep.join([scripts, *path])
    jobs = free_host_bytes() // (_BUILDS_AT_ONCE * _BYTES_A_COMPILER)
    variables.setdefault("MAX_JOBS", str(max(1, min(jobs, usable_cores()))))
    # FlashAttention 4 would compile its kernels anew for every engine.
    variables.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    # Someone at a terminal is likely to edit a file and run again.
    variables[KEEP] = choose(KEEP, variables.get(KEEP) or str(int(os.isatty(2))), "01")
    # That allocator cannot list its blocks, which the checks of addresses and of the pool read.
    for name in filter(variables.__contains__, ALLOCATOR):
        variables[name] = ASYNC_ALLOCATOR.sub("backend:native", variables[name])
    return variables


def replaces_the_allocator() -> bool:
    return any(ASYNC_ALLOCATOR.search(os.environ.get(name, "")) for name in ALLOCATOR)
