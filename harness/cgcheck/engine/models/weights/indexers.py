"""Lets a sparse layer's indexer select a token's own key, by a margin that no rounding can cross.

A fault in the indexer then loses the key that weighs most. The keys that rounding swaps at the end
of the ranking weigh little.
"""

from typing import Any

import torch

from cgcheck.engine.models.weights.routing import reserve_channels

_CONSTANT = 2.0
"""In deviations of the embeddings."""
_PARTS = ("wk", "wq_b", "weights_proj")


def select_own_keys(model: Any, embeddings: torch.Tensor) -> None:
    """Other kinds of indexer select blocks or compressed keys, beside a window of the newest."""
    layers = [module for module in model.modules() if _has_room(module)]
    if not layers:
        return
    # The heads' weights have no bias, and must be positive.
    reserve_channels(model, embeddings, 0, 1)
    embeddings[:, 0] = _CONSTANT * float(embeddings.float().std())
    for layer in layers:
        keys, queries, head_weights = (getattr(layer.indexer, part).weight for part in _PARTS)
        head_weights.zero_()[:, 0] = 1
        # The end of the low rank carries the key, and each head's query takes it from there.
        rank, size = layer.q_lora_rank, len(keys)
        layer.fused_qkv_a_proj.weight[rank - size : rank] = keys
        queries.unflatten(0, (-1, size))[..., -size:] += torch.eye(size).to(queries)


def _has_room(layer: Any) -> bool:
    indexer = getattr(layer, "indexer", None)
    parts = (getattr(layer, "fused_qkv_a_proj", None), *(getattr(indexer, p, None) for p in _PARTS))
    weights = [getattr(part, "weight", None) for part in parts]
    if not all(weight is not None and weight.is_floating_point() for weight in weights):
        return False
    return bool(layer.q_lora_rank >= layer.indexer.head_dim + layer.qk_rope_head_dim)
