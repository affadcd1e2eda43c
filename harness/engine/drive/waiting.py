"""Cheaper ways to wait for the GPU. While other engines share it, a wait takes milliseconds."""

import functools
from collections.abc import Callable

import torch

from harness.engine.ranks import local_gpu


def sleep_while_waiting() -> None:
    """By default CUDA spins, on a core that another engine could use."""
    from cuda.bindings import driver

    driver.cuInit(0)
    status, device = driver.cuDeviceGet(local_gpu())
    if status == driver.CUresult.CUDA_SUCCESS:  # PyTorch gives a better message if not.
        sleeping = driver.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC
        driver.cuDevicePrimaryCtxSetFlags(device, int(sleeping))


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
