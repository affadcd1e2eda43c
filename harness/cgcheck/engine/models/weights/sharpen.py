"""Makes attention depend on few keys. It takes the layers of Transformers and of vLLM alike."""

from typing import Any

import torch

_SCORE_SPREAD = 2.0
"""The deviation of attention scores. Near zero, a long context would average any error away."""
_SPARSE_SPREAD = 1.0
"""Rounding decides which keys are just selected, so none but a token's own may weigh much."""
_OWN_SCORE = 8.0
"""What every fourth head scores for the token itself, which then outweighs thousands of others."""
_HEADS_PER_MIRROR = 4
_FUSED = ("qkv_proj", "query_key_value", "c_attn", "wqkv", "Wqkv", "W_pack")


def sharpen(module: Any, config: Any) -> None:
    """Leaves any module alone that is not an attention layer with its projections."""
    inner = getattr(module, "attn", None)
    scales = ((module, "scaling"), (getattr(inner, "impl", None), "scale"), (module, "scale"))
    scaling = next(
        (found for at in scales if isinstance(found := getattr(*at, None), int | float)), 0
    )
    if not scaling:
        return
    spread = _SPARSE_SPREAD if is_sparse(module) else _SCORE_SPREAD
    if hasattr(module, "kv_lora_rank"):
        heads = _first(module, config, "num_local_heads", "num_heads", "num_attention_heads")
        _sharpen_latent(module, heads, scaling, spread)
    elif size := _first(module, inner, "head_dim", "head_size"):
        heads = _first(inner, config, "num_heads", "num_attention_heads")
        if projections := _queries_and_keys(module, heads, size):
            # A gate may follow each head's query.
            _mirror(*projections, slice(size), scaling, spread / size**0.5)
        _bound_normed_scores(getattr(module, "q_norm", None), scaling * size**0.5)


def is_sparse(attention: Any) -> bool:
    parts = ("topk_indices_buffer", "indexer")
    return any(getattr(attention, part, None) is not None for part in parts)


def _mirror(
    queries: torch.Tensor, keys: torch.Tensor, part: slice, scaling: float, gain: float
) -> None:
    """Gives some query heads the weights of their keys, so that a wrong newest token shows."""
    queries *= gain / scaling
    for head in range(0, len(queries), _HEADS_PER_MIRROR):
        queries[head] = 0
        key = keys[head * len(keys) // len(queries)]
        queries[head, part] = key * _OWN_SCORE / (scaling * keys.shape[1])


def _queries_and_keys(
    attention: Any, heads: int, size: int
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Views of the weights, each as [head, output, input]."""
    queries, keys = _weight(attention, "q_proj"), _weight(attention, "k_proj")
    name = next((name for name in _FUSED if _weight(attention, name) is not None), None)
    if name:
        layer = getattr(attention, name)
        fused = layer.weight.T if hasattr(layer, "nf") else layer.weight  # GPT-2's is transposed.
        if hasattr(layer, "output_sizes"):  # vLLM's, whatever the checkpoint's order.
            queries, keys, *_ = fused.split(layer.output_partition_sizes)
        elif name != "query_key_value":
            shared = (len(fused) - heads * size) // 2
            queries, keys, _ = fused.split([heads * size, shared, shared])
        elif len(fused) == 3 * heads * size:  # Head by head.
            by_head = fused.unflatten(0, (heads, 3, size))
            return by_head[:, 0], by_head[:, 1]
    if queries is None or keys is None or len(queries) < size:
        return None
    heads = min(heads, len(queries) // size)  # The config counts those of all ranks.
    if len(queries) % heads or len(keys) % size:
        return None
    return queries.unflatten(0, (heads, -1)), keys.unflatten(0, (-1, size))


def _sharpen_latent(attention: Any, heads: int, scaling: float, spread: float) -> None:
    """Of such a key, only the rotary part is a plain projection."""
    down, keys = _weight(attention, "q_a_proj"), _weight(attention, "kv_a_proj_with_mqa")
    if (fused := _weight(attention, "fused_qkv_a_proj")) is not None:
        down, keys = fused[: attention.q_lora_rank], fused[attention.q_lora_rank :]
    queries = _weight(attention, "q_proj" if down is None else "q_b_proj")
    if queries is None or keys is None:
        return
    rotary = keys[attention.kv_lora_rank :]
    if not 0 < len(rotary) <= queries.shape[1]:
        return
    if down is not None:  # The low rank then carries the key, and the queries pick it from there.
        down[: len(rotary)] = rotary
        rotary = torch.eye(len(rotary), len(down)).to(down)
    by_head = queries.unflatten(0, (heads, -1))
    gain = spread / by_head.shape[1] ** 0.5
    _mirror(by_head, rotary[None], slice(-len(rotary), None), scaling, gain)


def _bound_normed_scores(norm: Any, spread: float) -> None:
    """Gemma 4 does not scale its scores. One key would take all, and rounding would pick it."""
    weight = getattr(norm, "weight", None)
    if weight is not None and spread > _SCORE_SPREAD:
        offset = 0 if weight.any() else 1  # A norm that starts at zero adds one.
        weight.fill_(_SCORE_SPREAD / spread - offset)


def _weight(module: Any, name: str) -> Any:
    """Values of 4 bits come packed, and stay as they are drawn."""
    weight = getattr(getattr(module, name, None), "weight", None)
    return weight if weight is not None and weight.is_floating_point() else None


def _first(one: Any, other: Any, *names: str) -> int:
    values = (getattr(owner, name, None) for owner in (one, other) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)
