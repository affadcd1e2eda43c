"""Comparisons and views of tensors that several parts of an engine need."""

import math

import torch

from cgcheck.core.evidence import NOT_FINITE

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def row_errors(rows: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    errors = (rows.float() - truth.float()).norm(dim=-1) / truth.float().norm(dim=-1)
    finite: torch.Tensor = errors.nan_to_num(nan=NOT_FINITE).clamp(max=NOT_FINITE)
    return finite


def rounding_type(dtype: torch.dtype) -> torch.dtype:
    """float32 kernels may multiply in TF32, which has the mantissa of float16."""
    return torch.float16 if dtype == torch.float32 else dtype


def any_of(*flags: torch.Tensor) -> list[bool]:
    """For each tensor, whether any of its elements is set. It waits for the GPU only once."""
    return torch.stack([tensor.any() for tensor in flags]).tolist()


def as_floats(layer: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """vLLM keeps fp8 in unsigned bytes, and recurrent state in signed ones."""
    if layer.is_floating_point():
        return layer
    return layer.view(torch.float8_e4m3fn if layer.dtype == torch.uint8 else dtype)


def as_words(layer: torch.Tensor) -> torch.Tensor:
    """Wider elements are copied and compared that much faster."""
    raw = layer.view(torch.uint8)
    layout = raw.shape[-1], *raw.stride()[:-1], raw.storage_offset()
    return raw.view(_WORDS[math.gcd(8, raw.untyped_storage().size(), *layout)])
