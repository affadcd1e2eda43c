"""vLLM leaves the kernels of experts to the platform. These are the emulated one's, in PyTorch."""

import functools
import inspect
import runpy
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from cgcheck.core.errors import BrokenRun
from cgcheck.engine.hooks import table as hooks

_Function = Callable[[torch.Tensor], torch.Tensor]
_ACTIVATIONS: dict[str, _Function] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu2": lambda values: values.relu().square(),
}
_OAI_SLOPE, _OAI_LIMIT = 1.702, 7.0


def install() -> None:
    hooks.MONOLITHIC_EXPERTS.replace(False)
    hooks.EXPERTS.around(_apply)
    hooks.TOP_K_SOFTMAX.around(functools.partial(_top_k, lambda row: row.softmax(-1)))
    hooks.TOP_K_SIGMOID.around(functools.partial(_top_k, torch.sigmoid))


def follow_moved_experts() -> None:
    """Runs the router's module once more as on a GPU, to get vLLM's own kernel."""
    from vllm.platforms import current_platform

    with mock.patch.object(current_platform, "is_cuda_alike", return_value=True):
        names = runpy.run_path(inspect.getfile(hooks.EXPERT_PLACES.original()))
    hooks.EXPERT_PLACES.replace(names[hooks.EXPERT_PLACES.name])
    timed = {"elapsed_time": lambda *_: 0.0}
    hooks.EVENT.replace(type("TimedEvent", (hooks.EVENT.original(),), timed))


def _top_k(
    score: _Function,
    kernel: Any,
    weights: torch.Tensor,
    experts: torch.Tensor,
    places: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool = False,
    bias: torch.Tensor | None = None,
    scale: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    scores = score(logits.float())
    chosen = (scores if bias is None else scores + bias).topk(experts.shape[1]).indices
    shares = scores.gather(1, chosen)
    weights.copy_(scale * (shares / shares.sum(-1, keepdim=True) if renormalize else shares))
    experts.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))


def _apply(
    kernel: Any,
    method: Any,
    layer: Any,
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    **shared_experts: Any,
) -> torch.Tensor:
    """Every expert takes every row, since a graph cannot branch on the routing."""
    total = torch.zeros_like(x)
    if layer.expert_map is not None:  # Under expert parallelism, a rank has only some.
        # A warm-up skips the Triton kernel that finds moved experts, and so has any ids.
        known = topk_ids.clamp(0, len(layer.expert_map) - 1)
        topk_ids = layer.expert_map[known].masked_fill(topk_ids != known, -1)
    for expert, (up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        routed = topk_ids == expert
        share = (topk_weights * routed).sum(-1, keepdim=True).to(x.dtype)
        biases = (layer.w13_bias[expert], layer.w2_bias[expert]) if method.moe.has_bias else ()
        early = layer.apply_router_weight_on_input
        inner = functional.linear(x * share if early else x, up, *biases[:1])
        output = functional.linear(_activated(inner, layer.activation.value), down, *biases[1:])
        total += (output if early else output * share).where(routed.any(-1, keepdim=True), 0)
    return total


def _activated(inner: torch.Tensor, name: str) -> torch.Tensor:
    if name == "swigluoai":
        gate, up = (
            inner[:, ::2].clamp(max=_OAI_LIMIT),
            inner[:, 1::2].clamp(-_OAI_LIMIT, _OAI_LIMIT),
        )
        return (up + 1) * gate * (gate * _OAI_SLOPE).sigmoid()
    if not (function := _ACTIVATIONS.get(name.removesuffix("_no_mul"))):
        raise BrokenRun(f"experts with the activation {name} cannot be emulated")
    if name.endswith("_no_mul"):
        return function(inner)
    gate, up = inner.chunk(2, -1)
    return function(gate) * up
