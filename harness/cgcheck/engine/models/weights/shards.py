"""Which part of a model's weight a rank holds.

Each part has a seed of its own. Ranks that hold the same part then draw the same values, and heads
or experts that are mixed up between ranks give other rows.
"""

from collections.abc import Iterator
from typing import Any

import torch


def parts(module: Any, weight: torch.Tensor) -> Iterator[tuple[torch.Tensor, int]]:
    """Views of the weight, each with the number of its part."""
    if getattr(module, "num_kv_head_replicas", 1) > 1:  # There are fewer keys than ranks.
        queries = module.output_partition_sizes[0]
        yield weight[:queries], module.tp_size + module.tp_rank
        yield weight[queries:], module.tp_rank // module.num_kv_head_replicas
    elif experts := _experts(module):
        yield weight, experts.ep_rank * experts.tp_size + experts.tp_rank
    else:
        split = hasattr(module, "input_size_per_partition")
        yield weight, getattr(module, "tp_rank", 0) if split else 0


def inputs(module: Any, weight: torch.Tensor, narrows: bool) -> int:
    """Those of the whole layer. A projection back to the hidden size is split by its inputs."""
    if experts := _experts(module):
        return int(weight.shape[-1] * (experts.tp_size if narrows else 1))
    split_by_inputs = hasattr(module, "input_is_parallel")
    return int(weight.shape[-1] * (module.tp_size if split_by_inputs else 1))


def of_table(model: Any, table: torch.Tensor) -> int:
    """The first token that this rank embeds."""
    owner = next(module for module in model.modules() if getattr(module, "weight", None) is table)
    return int(owner.shard_indices.org_vocab_start_index) if hasattr(owner, "shard_indices") else 0


def _experts(module: Any) -> Any:
    return getattr(getattr(module, "moe_config", None), "moe_parallel_config", None)
