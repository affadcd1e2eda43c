"""vLLM's GPU worker, less its search for a GPU."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class EmulatedWorker(gpu_worker.Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.init_snapshot: Any = SimpleNamespace(free_memory=0)
        if hasattr(self, "_init_workspace_and_model_runner"):
            self._init_workspace_and_model_runner()
        else:  # Before vLLM 0.32.
            gpu_worker.init_workspace_manager(self.device)
            self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        return contextlib.nullcontext()
