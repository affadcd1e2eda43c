"""The collectives of emulated ranks. Each is made of one gather over Gloo, which a tape records."""

from typing import Any

import torch
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from cgcheck.graphs.tape import RECORDED_WHOLE

_GROUPS: dict[str, Any] = {}


@torch.library.custom_op(f"{RECORDED_WHOLE}::gather", mutates_args=())
def _gather(rows: torch.Tensor, group: str, sizes: list[int]) -> torch.Tensor:
    """The rows of all ranks, of which each has as many as `sizes` says."""
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in sizes]
    torch.distributed.all_gather(parts, padded, _GROUPS[group])
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


@_gather.register_fake
def _gathered(rows: torch.Tensor, group: str, sizes: list[int]) -> torch.Tensor:
    """For torch.compile."""
    return rows.new_empty(sum(sizes), *rows.shape[1:])


class EmulatedCommunicator(CudaCommunicator):  # type: ignore[misc]
    """vLLM captures only with a communicator of this class."""

    ca_comm = aiter_ar_comm = fi_pcie_ipc_ar_comm = fi_ar_comm = pynccl_comm = symm_mem_comm = None

    def __init__(self, **arguments: Any) -> None:
        DeviceCommunicatorBase.__init__(self, **arguments)
        _GROUPS[self.unique_name] = self.cpu_group
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_reduce(self, rows: torch.Tensor) -> torch.Tensor:
        return self.all_gatherv(rows[None]).sum(0)  # type: ignore[no-any-return]

    def all_gather(self, rows: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return torch.cat(self.all_gatherv(rows[None]).unbind(), dim)

    def all_gatherv(self, rows: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(rows, list):
            return [self.all_gatherv(each, dim, sizes) for each in rows]
        return _gather(rows, self.unique_name, sizes or [len(rows)] * self.world_size)

    def reduce_scatter(self, rows: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self.reduce_scatterv(rows, dim)

    def reduce_scatterv(
        self, rows: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        parts = self.all_reduce(rows).split(sizes or rows.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()  # type: ignore[no-any-return]

    def get_symmetric_memory_buffer(self, *args: Any) -> None:
        """There is no such memory."""
