"""Lets a token alone decide its experts, by a margin that no rounding can cross.

The last few channels of the hidden state hold the token's choice. Its embedding sets them, no layer
writes to them, and the routers read nothing else. Norms scale them all alike.
"""

import re
from typing import Any

import torch

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
ACTIVE_COUNTS = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k"),
)
_ROUTER = re.compile(r"\b(gate|router)\b")
_MIXER = re.compile(r"\b(fc|eh_proj|input_proj)\.weight$")
_CHOSEN = (2.0, 1.0)
"""In deviations of the embeddings. The chosen experts differ, so that mixed-up weights show."""
_PASSED_OVER = -2.0
_MOST_OTHER_ROWS = 8
"""A router may also have rows for shared experts, and padding."""


def route_by_token(model: Any, config: Any, embeddings: torch.Tensor) -> None:
    present, active = (_count(config, keys) for keys in (EXPERT_COUNTS, ACTIVE_COUNTS))
    hidden, weights = embeddings.shape[1], dict(model.named_parameters())
    gating = [weight for name, weight in weights.items() if _ROUTER.search(name)]
    for weight in gating:
        if not weight.is_floating_point() and weight.shape[1:] == (active,):  # A table by token.
            weight.copy_(torch.rand(len(weight), present).argsort()[:, :active])
    matrices = (weight for weight in gating if weight.shape[1:] == (hidden,))
    routers = [weight for weight in matrices if 0 <= len(weight) - present <= _MOST_OTHER_ROWS]
    if not routers or not 0 < active < present <= hidden // 2:
        return
    reserve_channels(model, embeddings, hidden - present, present)
    for weight in gating:
        if weight.shape == (present,) and weight.min() < weight.max():  # A bias for each expert.
            weight.zero_()
    for number, router in enumerate(routers):
        router.zero_()[:present, -present:] = torch.eye(present).roll(number, 0)
    levels = torch.full((present,), _PASSED_OVER)
    levels[:active] = torch.linspace(*_CHOSEN, active)
    choices = levels[torch.rand(len(embeddings), present).argsort()]
    embeddings[:, -present:] = choices * float(embeddings.float().std())


def reserve_channels(model: Any, embeddings: torch.Tensor, first: int, count: int) -> None:
    """Leaves these channels of the hidden state to the embeddings."""
    for name, weight in model.named_parameters():
        if weight is not embeddings and (weight.dim() > 1 or name.endswith("bias")):
            # On every axis, since layouts differ. A layer that reads them loses nothing it needs.
            for axis, size in enumerate(weight.shape):
                if size == embeddings.shape[1]:
                    weight.narrow(axis, first, count).zero_()


def pass_channels_on(drafter: Any) -> None:
    """A drafter mixes a token's embedding with a hidden state, and must keep those channels."""
    for name, weight in drafter.named_parameters():
        if _MIXER.search(name) and weight.shape[1] == 2 * len(weight):
            weight.diagonal()[~weight.any(dim=1)] = 1


def _count(config: Any, keys: tuple[str, ...]) -> int:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int)), 0)
