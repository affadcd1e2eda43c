"""The state of a drafter that samples, with `draft_sample_method="probabilistic"`.

It is appended to the drafter's hidden states, so that every comparison of those covers it too.
The sampled token itself cannot be compared, since rounding may flip it.
"""

from typing import Any

import torch
from torch.nn.functional import normalize, pad

_WAVES = 32
_INPUTS = 3
"""A draft's position, temperature and seed."""


def cached_logits(speculator: Any) -> torch.Tensor | None:
    """[request slot, draft, token], which the next step's verification reads.

    None if the drafter keeps none, or if ranks share them out.
    """
    cache = getattr(speculator, "draft_logits", None)
    return cache.values if cache is not None and cache.row_mapping is None else None


class DraftSampling:
    def __init__(self, speculator: Any, passes: int) -> None:
        self._speculator, device = speculator, speculator.device
        self._inputs = torch.zeros(passes, speculator.max_num_reqs, _INPUTS, device=device)
        self._waves = torch.arange(1, 1 + _WAVES, device=device)

    def keep_inputs(self, step: torch.Tensor, *arguments: torch.Tensor) -> None:
        """Runs inside the drafter's graphs, so it sees what their sampler sees."""
        positions, slots, temperatures, seeds = arguments
        inputs = positions, temperatures[slots], seeds[slots]
        stacked = torch.stack([each.float() for each in inputs], dim=-1)
        self._inputs[:, : len(stacked)].index_copy_(0, step, stacked[None])

    def appended(self, rows: torch.Tensor, passes: slice, places: Any, slots: Any) -> torch.Tensor:
        """`rows` are [pass, request, hidden]. Each of the four parts weighs half as much."""
        logits = cached_logits(self._speculator)
        assert logits is not None
        # A parallel drafter's first row may draft nothing.
        by_pass = pad(logits[slots].float(), (0, 0, len(self._inputs) - logits.shape[1], 0))
        # A number that is off by little must still give an unrelated vector.
        waves = (self._inputs[passes, places, :, None] * self._waves).cos()
        parts = by_pass.transpose(0, 1)[passes].nan_to_num(torch.nan, neginf=0), *waves.unbind(-2)
        weight = rows.norm(dim=-1, keepdim=True) / 2
        return torch.cat([rows, *(weight * normalize(part, dim=-1) for part in parts)], dim=-1)
