"""Lets a sparse layer's indexer select a token's own key, by a margin that no rounding can cross.

A fault in the indexer then loses the key that weighs most. The keys that rounding swaps at the end
of the ranking weigh little.
"""

from typing import Any

import torch

from cgcheck.engine.models.weights.routing import reserve_channels

_CONSTANT = 2.0
"""In deviations of the embeddings."""


def select_own_keys(model: Any, embeddings: torch.Tensor) -> None:
    """Other kinds of indexer select blocks or compressed keys, beside a window of the newest."""
    layers = [module for module in model.modules() if _has_room(module)]
    if not layers:
        return
    # The heads' weights have no bias, and must be positive.
    reserve_channels(model, embeddings, 0, 1)
    embeddings[:, 0] = _CONSTANT * float(embeddings.float().std())
    for layer in layers:
        keys, queries, head_weights = _indexer_weights(layer)
        head_weights.zero_()[:, 0] = 1
        # The end of the low rank carries the key, and each head's query takes it from there.
        rank, size = layer.q_lora_rank, len(keys)
        layer.fused_qkv_a_proj.weight[rank - size : rank] = keys
        queries.unflatten(0, (-1, size))[..., -size:] += torch.eye(size).to(queries)


def _indexer_weights(layer: Any) -> list[Any]:
    """Those of its keys, its queries and its heads. Kimi K3 has the first and last in one."""
    if fused := getattr(layer, "dsa_indexer", None):
        keys, heads = fused.wkv_index.weight.split(fused.wkv_index.output_sizes)
        return [keys, fused.wq_index.weight, heads]
    indexer = getattr(layer, "indexer", None)
    return [_weight(indexer, name) for name in ("wk", "wq_b", "weights_proj")]


def _weight(owner: Any, name: str) -> Any:
    return getattr(getattr(owner, name, None), "weight", None)


def _has_room(layer: Any) -> bool:
    weights = [*_indexer_weights(layer), _weight(layer, "fused_qkv_a_proj")]
    if not all(weight is not None and weight.is_floating_point() for weight in weights):
        return False
    return bool(layer.q_lora_rank >= len(weights[0]) + layer.qk_rope_head_dim)
