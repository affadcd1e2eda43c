"""The ranks that share a forward's collectives, and so must all rerun a step or none."""

import torch
from torch import distributed
from vllm.distributed import get_dp_group, get_pcp_group, get_tp_group


class Peers:
    """Those of one pipeline stage. They agree on the host, over vLLM's own groups."""

    def __init__(self) -> None:
        groups = (get_tp_group(), get_pcp_group(), get_dp_group())
        self._groups = [group.cpu_group for group in groups if group.world_size > 1]

    def any(self, *flags: object) -> list[bool]:
        """For each flag, whether it is set on any of them. All must ask, in the same order."""
        if not self._groups:
            return list(map(bool, flags))
        votes = torch.tensor(list(map(bool, flags)), dtype=torch.uint8, device="cpu")
        for group in self._groups:
            distributed.all_reduce(votes, distributed.ReduceOp.MAX, group)
        return list(map(bool, votes.tolist()))


def announce(setting: str) -> None:
    """Comes before the model is loaded. A rank without the plugin would never answer a vote."""
    distributed.distributed_c10d._get_default_store().set(_key(setting, distributed.get_rank()), "")


def all_have_announced(setting: str) -> bool:
    keys = [_key(setting, rank) for rank in range(distributed.get_world_size())]
    return bool(distributed.distributed_c10d._get_default_store().check(keys))


def _key(setting: str, rank: int) -> str:
    return f"cgcheck/{setting}/{rank}"
