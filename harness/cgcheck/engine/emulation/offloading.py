"""The copies of vLLM's offloading connector, which CUDA makes on a GPU. Each ends at once."""

import ctypes
from typing import Any

import numpy
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


class EmulatedRuntime(DeviceRuntime):  # type: ignore[misc]
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, **_: Any) -> "_Copier":
        return _Copier()


class _Copier:
    """Both vLLM's `CopyEngine` and its `CopyStream`."""

    def new_stream(self) -> "_Copier":
        return self

    def new_batch(self, count: int) -> Any:
        return CopyBatch(*numpy.zeros((3, count), numpy.uint64))

    def submit(self, batch: Any, count: int) -> None:
        for copy in numpy.stack([batch.dst_ptrs, batch.src_ptrs, batch.sizes], 1)[:count].tolist():
            ctypes.memmove(*copy)

    def done(self) -> bool:
        return True

    def _nothing(self, *_: object) -> None:
        """No copy is ever pending."""

    wait_for = wait_for_compute = make_compute_wait = synchronize = _nothing
    elapsed_seconds = close = _nothing
