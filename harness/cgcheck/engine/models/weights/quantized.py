"""Gives quantized layers their values, in the form in which a checkpoint would bring them."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cgcheck.core.errors import BadInput

_MATRIX = re.compile(r"(\w+_|)(qweight|weight|weight_packed)")
_LARGEST = {torch.float8_e4m3fn: 448, torch.int8: 127}
"""Weights of these types are drawn as floats, like all others, and then rounded."""
_CODE_DEVIATIONS = {torch.int32: 4.6, torch.uint8: 2.9}
"""Those of these are packed, and drawn as random bits: integers of 4 bits, and floats of 4."""
_SCALES = ("weight_scale", "weight_scale_inv", "scales")
_CONSTANTS = {
    "input_scale": 0.05,
    **dict.fromkeys(("weight_scale_2", "weight_global_scale", "input_global_scale"), 1),
    **dict.fromkeys(("weight_amax", "weight_outer_scale_denominator"), 1),
    **dict.fromkeys(("g_idx", "weight_g_idx", "g_idx_sort_indices", "weight_shape", "bias"), 0),
}
_ZERO_POINTS, _MIDDLE_CODES = ("qzeros", "weight_zero_point"), 0x88
_EXPONENT_BIAS = 127


class _Matrix(NamedTuple):
    layer: Any
    weight: Any
    dtype: torch.dtype
    beside: dict[str, Any]
    """Its scales and the like, without the prefix that they share with it."""


def check_quantization(model: Any) -> None:
    if not (matrices := list(_matrices(model))):
        raise BadInput("none of the layers that are left is quantized")
    for matrix in matrices:
        if matrix.dtype not in _LARGEST | _CODE_DEVIATIONS:
            raise BadInput(f"cgcheck cannot draw weights of the type {matrix.dtype}")
        if unknown := sorted(set(matrix.beside) - {*_SCALES, *_CONSTANTS, *_ZERO_POINTS}):
            raise BadInput(f"cgcheck cannot draw its {unknown[0]}")


@contextlib.contextmanager
def quantized_afterwards(model: Any) -> Iterator[set[str]]:
    """Gives the names of the parameters that are left to draw."""
    matrices, drawn = list(_matrices(model)), set()
    for number, matrix in enumerate(matrices):
        drawn |= set(map(id, matrix.beside.values()))
        for name in matrix.beside.keys() & _CONSTANTS:
            matrix.beside[name].fill_(_CONSTANTS[name])
        for name in matrix.beside.keys() & set(_ZERO_POINTS):
            matrix.beside[name].data.view(torch.uint8).fill_(_MIDDLE_CODES)
        if matrix.dtype in _LARGEST:
            matrix.weight.data = torch.empty_like(matrix.weight, dtype=torch.float32)
        else:
            drawn.add(id(matrix.weight))
            _draw_codes(matrix, number)
    yield {name for name, weight in model.named_parameters() if id(weight) not in drawn}
    for matrix in matrices:
        if largest := _LARGEST.get(matrix.dtype):
            values = matrix.weight / _set_scales(matrix, float(matrix.weight.abs().max()) / largest)
            rounded = values if matrix.dtype.is_floating_point else values.round()
            matrix.weight.data = rounded.to(matrix.dtype)


def _matrices(model: Any) -> Iterator[_Matrix]:
    for layer in model.modules():
        own = dict(layer.named_parameters(recurse=False))
        for name, weight in own.items():
            plain = weight.is_floating_point() and weight.element_size() > 1
            if not plain and (found := _MATRIX.fullmatch(name)):
                others = (other for other in own if other != name and other.startswith(found[1]))
                beside = {other.removeprefix(found[1]): own[other] for other in others}
                yield _Matrix(layer, weight, weight.dtype, beside)


def _draw_codes(matrix: _Matrix, seed: int) -> None:
    weight, layer = matrix.weight, matrix.layer
    seeded = torch.Generator(weight.device).manual_seed(seed)
    inputs = getattr(layer, "input_size", None) or layer.hidden_size
    deviation, codes = _CODE_DEVIATIONS[matrix.dtype], weight.data.view(torch.uint8)
    # Without the lowest code, the values lie evenly around zero.
    if codes.numel() == inputs * getattr(layer, "output_size", 0):  # Integers of 8 bits.
        codes.random_(1, 256, generator=seeded)
        deviation *= 16
    else:
        codes.random_(1, 16, generator=seeded)
        codes += 16 * torch.empty_like(codes).random_(1, 16, generator=seeded)
    _set_scales(matrix, inputs**-0.5 / deviation / 2)


def _set_scales(matrix: _Matrix, least: float) -> float:
    """To the next power of two, which every format of scales can hold."""
    exponent = math.ceil(math.log2(least or 1))
    for name in matrix.beside.keys() & set(_SCALES):
        scales = matrix.beside[name].data
        if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
            scales.view(torch.uint8).fill_(_EXPONENT_BIAS + exponent)
        else:
            scales.fill_(2.0**exponent)
    return 2.0**exponent
