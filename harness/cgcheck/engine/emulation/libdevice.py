"""CUDA's math library for Triton's interpreter, where its functions would give None."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import numpy
import torch
from triton.language import core
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

from cgcheck.core.errors import BrokenRun
from cgcheck.engine.hooks import table as hooks

_SAME_NAME = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sqrt", "rsqrt"),
    *("sin", "cos", "tanh", "erf", "floor", "ceil", "trunc", "isnan", "isinf"),
)
_IN_PYTORCH = {name: name for name in _SAME_NAME} | {
    **{f"fast_{name}f": name for name in ("exp", "log", "log2", "sin", "cos", "pow")},
    **{"div_rn": "div", "fast_dividef": "div", "rcp_rn": "reciprocal", "rint": "round"},
}


def install() -> None:
    for module in (libdevice, cuda_libdevice):
        for name, _ in inspect.getmembers(module, inspect.isfunction):
            own = _elementwise(name) if name in _IN_PYTORCH else _lacking(f"libdevice.{name}")
            setattr(module, name, own)
    hooks.INLINE_ASSEMBLY.replace(_lacking("inline assembly"))
    hooks.EXTERNAL_FUNCTION.replace(_lacking("an external function"))


def _elementwise(name: str) -> Callable[..., Any]:
    def compute(*values: Any) -> Any:
        operands = list(map(interpreter.interpreter_semantic.to_tensor, values))
        widest = max(operands, key=lambda each: (len(each.shape), each.handle.data.size))
        data = (torch.from_numpy(numpy.array(each.handle.data)) for each in operands)
        result = getattr(torch, _IN_PYTORCH[name])(*data).numpy()
        kind = core.int1 if result.dtype == bool else operands[0].dtype
        handle = interpreter.TensorHandle(result.astype(interpreter._get_np_dtype(kind)), kind)
        return core.tensor(handle, core.block_type(kind, widest.shape) if widest.shape else kind)

    return compute


def _lacking(what: str) -> Callable[..., NoReturn]:
    """It is the machine that lacks it, so the backend must not be blamed."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise BrokenRun(f"a Triton kernel uses {what}, which cannot be emulated")

    return refuse
