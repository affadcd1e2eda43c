"""Makes this process one rank of an engine, under vLLM's external launcher."""

import os
from typing import Any

from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.v1.executor import uniproc_executor

from cgcheck.core.errors import BrokenRun
from cgcheck.core.ranks import ON_LOOPBACK, SHARING_A_GPU
from cgcheck.core.spec import Setup
from cgcheck.engine.patching import around
from cgcheck.process.messages import Rank

_NCCL_THAT_SHARES = 23000


def own_gpus() -> int:
    """How many this engine was given."""
    return len(list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))))


def local_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def join(rank: Rank) -> None:
    """Must precede the engine's config."""
    gpus = own_gpus()
    os.environ.update(RANK=str(rank.number), LOCAL_RANK=str(rank.number % max(1, gpus)))
    _meet_in_a_file(f"file://{rank.store}")
    if rank.count == 1:
        return
    os.environ.update(ON_LOOPBACK)
    # Only another launcher sends through these queues, and a kill would leave their shared memory.
    around(MessageQueue, "create_from_process_group")(lambda *args, **kwargs: None)
    if 0 < gpus < rank.count:
        _require_nccl_that_shares(rank.count)
        os.environ.update(SHARING_A_GPU)
        _deny_symmetric_memory()
        _deny_fused_all_reduce()


def rank_arguments(setup: Setup) -> dict[str, Any]:
    """Those that vLLM needs beside the setup's own sizes."""
    if (ranks := setup.ranks).count == 1:
        return {}
    if ranks.prefill_context > 1 and (
        setup.drafts or setup.vllm_scheduler or ranks.data * ranks.decode_context > 1
    ):
        raise BrokenRun(
            "cgcheck checks prefill context parallelism without drafts, vLLM's scheduler, and "
            "decode context or data parallelism"
        )
    os.environ.setdefault("RANK", "0")  # A survey configures the first.
    shared = own_gpus() < ranks.count
    return {
        "distributed_executor_backend": "external_launcher",
        "disable_custom_all_reduce": shared,
    }


def _meet_in_a_file(address: str) -> None:
    """A port would be open on every interface, and vLLM's own file would outlive a kill."""
    if hasattr(uniproc_executor, name := "get_file_store_init_method"):
        around(uniproc_executor, name)(lambda _: address)
    launcher = uniproc_executor.ExecutorWithExternalLauncher
    around(launcher, "_distributed_args")(lambda found, executor: (address, *found(executor)[1:]))


def _deny_symmetric_memory() -> None:
    """Models take it for granted between the ranks of one machine, and PyTorch refuses it here."""
    from vllm.distributed.device_communicators import nvlink_fabric

    around(nvlink_fabric, "in_the_same_node_as")(lambda *args, **kwargs: [False])
    around(nvlink_fabric, "has_cross_node_nvlink")(lambda *args, **kwargs: False)


def _deny_fused_all_reduce() -> None:
    """DeepSeek V3.2 asks for it whatever the options say, and it takes minutes to build."""
    from vllm.distributed.device_communicators import flashinfer_all_reduce

    around(flashinfer_all_reduce, "_create_workspace")(lambda *args, **kwargs: None)


def _require_nccl_that_shares(ranks: int) -> None:
    from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

    if (library := NCCLLibrary()).ncclGetRawVersion() < _NCCL_THAT_SHARES:
        raise BrokenRun(
            f"{ranks} ranks need a GPU each, or NCCL 2.30 to share one, and this is NCCL "
            f"{library.ncclGetVersion()}"
        )
