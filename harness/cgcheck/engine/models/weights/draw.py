"""Draws the weights of Transformers' model, or of vLLM's own."""

import math
import re
import zlib
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from cgcheck.engine.models.weights import shards
from cgcheck.engine.models.weights.indexers import select_own_keys
from cgcheck.engine.models.weights.quantized import quantized_afterwards
from cgcheck.engine.models.weights.routing import pass_channels_on, route_by_token
from cgcheck.engine.models.weights.sharpen import is_sparse, sharpen

_EMBEDDING = 0.5
_FEED_FORWARD_GAIN = 0.5
"""A quiet feed-forward layer leaves attention the larger share of the hidden state."""
_SINK_SCORE = 5.0
"""About what a hundred keys add up to, so a sink takes a large share of the attention."""
_SPARSE_SINK_SCORE = 1.0
"""The scores of a sparse layer are lower."""
_FORGETTING = (0.003, 0.3)
"""The range of recurrent heads' decay rates. Some then remember hundreds of tokens."""
_BESIDE_THE_TOKENS = (".token_type_embeddings", ".position_embeddings")
"""An encoder adds these tables to that of its tokens."""
_DOWN = re.compile(r"down_proj|w2|output_linear")


@torch.no_grad()
def draw_for_transformers(model: Any) -> None:
    """What is not drawn here keeps Transformers' initial value."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            gain = _FEED_FORWARD_GAIN if name.endswith("down_proj") else 1.0
            module.weight.normal_(0, gain * module.in_features**-0.5)
        elif isinstance(module, Conv1D):  # A linear layer, transposed.
            module.weight.normal_(0, len(module.weight) ** -0.5)
        elif name.endswith(_BESIDE_THE_TOKENS):
            module.weight.normal_(0, _EMBEDDING)
        elif isinstance(module, torch.nn.Conv1d):
            module.weight.normal_(0, module.kernel_size[0] ** -0.5)
        else:
            for own, weight in module.named_parameters(name, recurse=False):
                if weight.dim() == 3:
                    weight.normal_(0, _expert_deviation(own, weight, model.config.hidden_size))
    embeddings = model.get_input_embeddings()
    embeddings.weight.normal_(0, _EMBEDDING / float(getattr(embeddings, "embed_scale", 1)))
    _finish(model, model.config, embeddings.weight)


@torch.no_grad()
def draw_for_vllm(model: Any, config: Any, embeddings: list[torch.Tensor]) -> None:
    """vLLM leaves its weights without a value. The first table is the tokens' own."""
    with quantized_afterwards(model) as undrawn:
        _draw_layers(model, undrawn)
        _draw_embeddings(model, embeddings)
        torch.manual_seed(0)
        select_own_keys(model, embeddings[0])
        _finish(model, config, embeddings[0])
        pass_channels_on(model)


def _draw_layers(model: Any, undrawn: set[str]) -> None:
    for owner, module in model.named_modules():
        for name, weight in module.named_parameters(owner, recurse=False):
            if name not in undrawn or weight.is_meta:  # That of an encoder which is left out.
                continue
            if not weight.is_floating_point() or name.endswith("bias"):
                weight.zero_()
            elif "Norm" in (kind := type(module).__name__):
                adds_one = getattr(module, "zero_centered", "Gemma" in kind and not weight.any())
                weight.fill_(0 if adds_one else 1)
            elif weight.dim() > 1:
                gain = _FEED_FORWARD_GAIN if _DOWN.search(name) else 1.0
                deviation = gain * shards.inputs(module, weight, bool(_DOWN.search(name))) ** -0.5
                for part, number in shards.parts(module, weight):
                    part.normal_(0, deviation, generator=_seeded(weight, name, number))
            else:
                weight.fill_(1)


def _seeded(weight: torch.Tensor, name: str, shard: int) -> torch.Generator:
    return torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode(), shard))


def _draw_embeddings(model: Any, embeddings: list[torch.Tensor]) -> None:
    """Gemma multiplies them by the root of their width."""
    scales = (
        b for name, b in model.named_buffers() if name.endswith(("normalizer", "embed_scale"))
    )
    deviation = _EMBEDDING / float(next(scales, 1))
    for number, table in enumerate(embeddings):
        seed = number + len(embeddings) * shards.of_table(model, table)
        table.normal_(0, deviation, generator=torch.Generator(table.device).manual_seed(seed))


def _expert_deviation(name: str, weight: torch.Tensor, hidden: int) -> float:
    """Transformers has the experts' matrices either way round."""
    inner = math.prod(weight.shape[1:]) / hidden
    return float(_FEED_FORWARD_GAIN * inner**-0.5 if _DOWN.search(name) else hidden**-0.5)


def _finish(model: Any, config: Any, embeddings: torch.Tensor) -> None:
    for module in model.modules():
        if _tensor(module, "dt_bias") is not None:
            _lengthen_memory(module)
        for name in ("sinks", "attn_sink", "attention_sink_bias"):
            if (sinks := _tensor(module, name)) is not None:
                sinks.normal_(_SPARSE_SINK_SCORE if is_sparse(module) else _SINK_SCORE, 1)
        sharpen(module, config)
    route_by_token(model, config, embeddings)


def _lengthen_memory(mixer: Any) -> None:
    """As initialised, a recurrent layer forgets at once, and a wrong state would hardly show."""
    slowest, fastest = map(math.log, _FORGETTING)
    if (logarithms := _tensor(mixer, "A_log")) is not None:
        logarithms.view(-1).copy_(torch.linspace(slowest, fastest, logarithms.numel()))
    elif (rates := _tensor(mixer, "A")) is not None:  # vLLM's Mamba keeps them as it uses them.
        rates.view(-1).copy_(-torch.linspace(slowest, fastest, rates.numel()).exp())
    mixer.dt_bias.zero_()
    if hasattr(mixer, "D") and mixer.conv1d.bias is not None:
        # With B and C mostly positive, no head's output cancels out. The norm that follows would
        # blow the rounding error of such a row up.
        mixer.conv1d.bias[mixer.intermediate_size :] = 1


def _tensor(module: Any, name: str) -> torch.Tensor | None:
    return found if isinstance(found := getattr(module, name, None), torch.Tensor) else None
