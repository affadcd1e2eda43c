"""Ways for an engine to die or to stall on one batch."""

import ctypes
import functools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from .catalogue import patch
from .tools import (
    after_triton_build,
)

UNLUCKY_LENGTH = 13


def on_unlucky_decode(action):
    def check(metadata):
        if metadata.max_query_len == 1 and UNLUCKY_LENGTH in metadata.seq_lens.tolist():
            action()

    after_triton_build(check)


@patch
def segfault_on_one_batch():
    on_unlucky_decode(lambda: ctypes.string_at(0))


@patch
def illegal_access_on_one_batch():
    """It needs a GPU, and there it stops every client of an MPS server."""
    import torch

    def write_nowhere():
        nowhere = torch._C._construct_storage_from_data_pointer(4096, torch.device("cuda:0"), 8)
        torch.empty(0, dtype=torch.uint8, device="cuda:0").set_(nowhere).fill_(1)

    on_unlucky_decode(write_nowhere)


@patch
def killed_on_one_batch():
    on_unlucky_decode(lambda: os.kill(os.getpid(), signal.SIGKILL))


def run_out_of_memory():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@patch
def out_of_memory_on_one_batch():
    on_unlucky_decode(run_out_of_memory)


@patch
def out_of_memory_beside_a_neighbour():
    """The test lays a file named `neighbour` beside the one that names the fault."""
    neighbour = Path(os.environ["PLANTED_FAULT"].removeprefix("@")).with_name("neighbour")
    on_unlucky_decode(lambda: neighbour.exists() and run_out_of_memory())


@patch
def exception_on_one_batch():
    on_unlucky_decode(lambda: [][0])


@patch
def endless_wait_on_one_batch():
    on_unlucky_decode(lambda: time.sleep(3600))


@patch
def slow_compilation_on_one_batch():
    import torch

    def slowly(graph, _):
        time.sleep(18)
        return graph

    on_unlucky_decode(lambda: torch.compile(lambda x: x * 2, backend=slowly)(torch.ones(1)))


@patch
def nvcc_on_one_batch():
    """As DeepGEMM calls it: no frame of a compiler is on Python's stack."""

    def build():
        with tempfile.TemporaryDirectory() as folder:
            (nvcc := Path(folder, "nvcc")).symlink_to(shutil.which("sleep"))
            subprocess.run([nvcc, "20"], check=True)

    on_unlucky_decode(functools.cache(build))
