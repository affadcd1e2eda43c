"""Makes this process one rank of an engine, under vLLM's external launcher."""

import os
from typing import Any

from cgcheck.core.errors import BrokenRun
from cgcheck.core.ranks import ON_LOOPBACK, SHARING_A_GPU
from cgcheck.core.spec import Setup
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.stages import allow_stages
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
    hooks.MESSAGE_QUEUE.returns(None)
    if 0 < gpus < rank.count:
        _require_nccl_that_shares(rank.count)
        os.environ.update(SHARING_A_GPU)
        hooks.SAME_NODE.around(lambda *args, **kwargs: [False])
        hooks.CROSS_NODE.returns(False)
        hooks.FUSED_ALL_REDUCE.returns(None)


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
    if ranks.pipeline > 1:
        allow_stages()
    os.environ.setdefault("RANK", "0")  # A survey configures the first.
    shared = own_gpus() < ranks.count
    return {
        "distributed_executor_backend": "external_launcher",
        "disable_custom_all_reduce": shared,
    }


def _meet_in_a_file(address: str) -> None:
    if hooks.FILE_STORE.exists():
        hooks.FILE_STORE.returns(address)
    hooks.RENDEZVOUS.around(lambda found, executor: (address, *found(executor)[1:]))


def _require_nccl_that_shares(ranks: int) -> None:
    from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

    if (library := NCCLLibrary()).ncclGetRawVersion() < _NCCL_THAT_SHARES:
        raise BrokenRun(
            f"{ranks} ranks need a GPU each, or NCCL 2.30 to share one, and this is NCCL "
            f"{library.ncclGetVersion()}"
        )
