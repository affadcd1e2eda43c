"""Gives an fp8 cache the scales that a calibrated checkpoint would bring."""

from typing import Any

import torch

_SCALES = {"k": 0.21, "v": 0.57}
"""Unlike each other and no powers of two, so that one which is lost or mistaken shows."""
_SCALED_AS_A_WHOLE = ("fp8", "fp8_e4m3", "fp8_e5m2")


@torch.no_grad()
def set_kv_scales(runner: Any) -> None:
    """Every other layer keeps the default of 1, for which kernels have paths of their own."""
    modules = runner.compilation_config.static_forward_context.values()
    quantized = [m for m in modules if getattr(m, "kv_cache_dtype", "") in _SCALED_AS_A_WHOLE]
    for number, layer in enumerate(quantized[::2]):
        for part, first in _SCALES.items():
            scale = first * (1 + number / 8)
            getattr(layer, f"_{part}_scale").fill_(scale)
            setattr(layer, f"_{part}_scale_float", scale)
            if hasattr(layer, on_host := f"_{part}_scale_cpu"):
                getattr(layer, on_host).fill_(scale)
