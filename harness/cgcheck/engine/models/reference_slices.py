"""The parts of a Transformers model whose memory grows fastest, run on a few tokens at a time."""

import sys
from typing import Any

import torch
import transformers
from transformers.masking_utils import eager_mask

from cgcheck.engine.hooks import table as hooks

_IMPLEMENTATION = "cgcheck_reference"
_SCORES_AT_ONCE = 1 << 24
_SCANNED_AT_ONCE = 1024


def run_in_slices(model: Any) -> None:
    code = sys.modules[type(model).__module__]
    if hasattr(code, "eager_attention_forward"):
        transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
        transformers.AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)
        model.config._attn_implementation = _IMPLEMENTATION
    if hasattr(code, hooks.MAMBA_SCAN.name) and code.__name__.startswith("transformers."):
        hooks.MAMBA_SCAN.around(_scan, on=code)


def _attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """The model's own attention, in float32 as kernels sum it."""
    attend = sys.modules[type(module).__module__].eager_attention_forward
    dtype = query.dtype
    # Kernels round the queries to the type of the cache as well.
    stored = getattr(module, "cgcheck_cache_dtype", None) or dtype
    query, key, value = (tensor.to(stored).float() for tensor in (query, key, value))
    count = max(1, _SCORES_AT_ONCE // (query.shape[:2].numel() * key.shape[2]))
    if mask is None:  # An encoder's.
        mask = query.new_zeros(1, 1, query.shape[2], 1)
    slices = zip(query.split(count, 2), mask.split(count, 2), strict=True)
    outputs = [attend(module, q, key, value, m.float(), **options)[0] for q, m in slices]
    return torch.cat(outputs, dim=1).to(dtype), None


def _scan(original: Any, x: Any, dt: Any, a: Any, b: Any, c: Any, **options: Any) -> Any:
    """In Transformers 5.17, one call takes memory by the square of its number of chunks."""
    chunk = options["chunk_size"]
    count = chunk * max(1, _SCANNED_AT_ONCE // (len(x) * chunk))
    outputs, state = [], options.pop("initial_states", None)
    with_state = options.pop("return_final_states", False)
    for parts in zip(*(tensor.split(count, 1) for tensor in (x, dt, b, c)), strict=True):
        output, state = original(
            *parts[:2], a, *parts[2:], initial_states=state, return_final_states=True, **options
        )
        outputs.append(output)
    output = torch.cat(outputs, dim=1)
    return (output, state) if with_state else output
