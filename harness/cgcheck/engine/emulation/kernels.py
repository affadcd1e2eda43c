"""The CUDA kernels that DFlash calls directly, in PyTorch, and the host's flags of LoRA's."""

import inspect
from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from cgcheck.engine.hooks import table as hooks
from cgcheck.graphs.tape_memory import note_result


def install() -> None:
    hooks.RMS_NORM.around(_rms_norm)
    hooks.ROTARY_EMBEDDING.around(_rotate)
    hooks.TOWER_ATTENTION.around(_attend_in_a_tower)
    hooks.LORA_METADATA.after(lambda meta, *_: _note_host_tensors(meta))


def _rms_norm(
    kernel: Any, out: torch.Tensor, values: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> None:
    """A weight with two axes has a row for each index of the first axis."""
    if weight.dim() > 1:
        weight = weight.view(len(weight), *[1] * (values.dim() - 2), -1)
    exact = values.float()
    out.copy_(exact * (exact.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight)


def _rotate(
    kernel: Any,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    angles: torch.Tensor,
    is_neox: bool,
) -> None:
    arguments = head_size, angles.shape[-1], angles, is_neox
    rotated = RotaryEmbedding.forward_static(positions, query, key, *arguments)
    for old, new in zip((query, key), rotated, strict=True):
        if old is not None:
            old.copy_(new)


def _attend_in_a_tower(native: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if layer.attn_backend.name == "TRITON_ATTN":
        longest = inspect.signature(native).bind(layer, *args, **kwargs).arguments["max_seqlen"]
        note_result(longest, of_host_tensors=True)
        return layer.forward_cuda(*args, **kwargs)
    return native(layer, *args, **kwargs)


def _note_host_tensors(meta: Any) -> None:
    for name in dir(meta):
        if name.endswith("_cpu"):
            note_result(getattr(meta, name), of_host_tensors=True)
