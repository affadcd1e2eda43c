"""Cheaper ways to wait for the GPU. While other engines share it, a wait takes milliseconds."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from cgcheck.core.errors import BrokenRun
from cgcheck.engine.ranks import local_gpu

_SECONDS_TO_REST = 0.5


def sleep_while_waiting() -> None:
    """By default CUDA spins, on a core that another engine could use."""
    from cuda.bindings import driver

    driver.cuInit(0)
    status, device = driver.cuDeviceGet(local_gpu())
    if status == driver.CUresult.CUDA_SUCCESS:  # PyTorch gives a better message if not.
        sleeping = driver.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC
        driver.cuDevicePrimaryCtxSetFlags(device, int(sleeping))


def hold_the_stream(seconds: float) -> None:
    """The driver's own thread sleeps, without the GIL, and the GPU is free for other engines.

    `torch.cuda._sleep` spins on the GPU, and can hang there when another process crashes.
    """
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    sleep, microseconds = ctypes.CDLL(None).usleep, ctypes.c_void_p(round(seconds * 1e6))
    if status := ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, sleep, microseconds):
        torch.accelerator.synchronize()  # An earlier kernel's fault is the backend's.
        raise BrokenRun(f"cuLaunchHostFunc has failed with the status {status}")


def comes_to_rest() -> bool:
    """Whether the GPU finishes this process's work. It will not if a collective lacks a rank."""
    if not torch.cuda.is_initialized():
        return True
    waiting = ThreadPoolExecutor(1).submit(torch.accelerator.synchronize, local_gpu())
    return waiting in wait([waiting], _SECONDS_TO_REST).done and not waiting.exception()


class Downloads:
    """Values that are on their way to the host."""

    def __init__(self) -> None:
        self._pending: list[Callable[[], object]] = []

    def start(self, values: torch.Tensor, then: Callable[[torch.Tensor], None]) -> None:
        self.afterwards(functools.partial(then, values.to("cpu", non_blocking=True)))

    def afterwards(self, action: Callable[[], object]) -> None:
        self._pending.append(action)

    def finish(self) -> None:
        """Waits for all of the GPU's work."""
        torch.accelerator.synchronize()
        while self._pending:
            self._pending.pop(0)()
