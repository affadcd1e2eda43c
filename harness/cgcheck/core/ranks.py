"""How many processes an engine has, and what each is for."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

MOST_RANKS = 8
OPTIONS = {
    "tensor": "tensor_parallel_size",
    "decode_context": "decode_context_parallel_size",
    "prefill_context": "prefill_context_parallel_size",
    "data": "data_parallel_size",
    "pipeline": "pipeline_parallel_size",
}
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
SHARING_A_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    # With all its channels, NCCL takes gigabytes on each rank.
    "NCCL_MAX_NCHANNELS": "2",
    # These map the memory of one GPU into another.
    "NCCL_NVLS_ENABLE": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_DIRECT_DCP_A2A": "0",
    "VLLM_USE_DIRECT_DCP_Q_GATHER": "0",
    "VLLM_USE_DIRECT_DCP_KV_GATHER": "0",
}


class Ranks(Struct, frozen=True):
    tensor: int = 1
    decode_context: int = 1
    """These are ranks of the other kinds, which also share out each request's cache."""
    prefill_context: int = 1
    data: int = 1
    pipeline: int = 1

    @property
    def count(self) -> int:
        return self.tensor * self.prefill_context * self.data * self.pipeline

    def data_rank(self, rank: int) -> int:
        """Ranks with the same one get the same batch."""
        return rank * self.data // self.count


def ranks_of(options: Mapping[str, object]) -> Ranks:
    sizes = {}
    for kind, name in OPTIONS.items():
        size = options.get(name, 1)
        if type(size) is not int or not 1 <= size <= MOST_RANKS:
            raise ValueError(f"{name!r} is {size!r}, and must be a number from 1 to {MOST_RANKS}")
        sizes[kind] = size
    if (ranks := Ranks(**sizes)).count > MOST_RANKS:
        raise ValueError(f"the options ask for {ranks.count} ranks, and the limit is {MOST_RANKS}")
    return ranks


def name_ranks(ranks: Sequence[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"
