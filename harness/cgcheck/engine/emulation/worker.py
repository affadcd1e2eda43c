"""vLLM's GPU worker, less its search for a GPU."""

import contextlib
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from cgcheck.engine.emulation.experts import follow_moved_experts
from cgcheck.engine.hooks import table as hooks


class _Sleeper:
    """Zeroes what a sleep discards: the cache, and at level 2 the weights."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner

    def suspend(self, discardable: Collection[int] = ()) -> None:
        weights = (weight.untyped_storage() for weight in self._runner.model.parameters())
        caches = (cache.untyped_storage() for cache in self._runner.kv_caches)
        for storage in (*caches, *(each for each in weights if each.data_ptr() in discardable)):
            storage.fill_(0)

    def resume(self, tags: list[str] | None = None) -> None:
        """The memory has never left."""


def _emulate_offloading() -> None:
    from cgcheck.engine.emulation.offloading import EmulatedRuntime

    hooks.OFFLOAD_RUNTIME.replace(lambda _: EmulatedRuntime())


class EmulatedWorker(gpu_worker.Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        if self.vllm_config.kv_transfer_config:
            _emulate_offloading()
        if self.parallel_config.enable_eplb:
            follow_moved_experts()
        self.init_snapshot: Any = SimpleNamespace(free_memory=0)
        if hasattr(self, "_init_workspace_and_model_runner"):
            self._init_workspace_and_model_runner()
        else:  # Before vLLM 0.32.
            gpu_worker.init_workspace_manager(self.device)
            self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    @property
    def sleep_mode_backend(self) -> Any:
        return _Sleeper(self.model_runner)

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        return contextlib.nullcontext()
