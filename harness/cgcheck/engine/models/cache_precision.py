"""How much of its keys and values an engine's cache keeps."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, get_kv_quant_mode

from cgcheck.engine.inspect.cache_layers import bits_a_value


class CachePrecision(NamedTuple):
    bits: float
    """For each value, in the layer that keeps the fewest."""
    rounded_to: torch.dtype | None
    """What the reference rounds to in its place, unless that is the model's own type."""
    packed: bool
    """It has a format of its own, and `rounded_to` only stands in for that."""


def cache_precision(specs: Iterable[Any], name: str, model_dtype: torch.dtype) -> CachePrecision:
    """`specs` are those of all layers, and `name` is vLLM's for the cache's type."""
    own = torch.finfo(model_dtype).bits
    bits = min(
        (bits_a_value(spec) for spec in specs if isinstance(spec, AttentionSpec)), default=own
    )
    if name == "auto" and bits >= own:
        return CachePrecision(bits, None, packed=False)
    if isinstance(dtype := getattr(torch, name, None), torch.dtype):
        return CachePrecision(bits, dtype, packed=False)
    # Of the formats with 8 bits that have scales, e4m3 loses the most.
    fp8 = torch.float8_e5m2 if name.endswith("e5m2") else torch.float8_e4m3fn
    plain = get_kv_quant_mode(name) == KVQuantMode.FP8_PER_TENSOR and bits == 8
    return CachePrecision(bits, fp8, packed=not plain)
