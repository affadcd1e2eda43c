"""Gives each row a tolerance from what rounding does to that very row.

In a real model a few rows are ten times as sensitive as the rest, as where an expert is nearly
chosen. One tolerance that is wide enough for those would hide garbage in all others.
"""

import contextlib
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from cgcheck.core.evidence import NOT_FINITE
from cgcheck.engine.inspect.live.peers import Peers

MARGIN, MOST_NOISE = 3, 0.2
_SAMPLES, _SAMPLES_A_SIZE, _REMEMBERED = 32, 8, 64


class Nudge(NamedTuple):
    """A random change of a forward's inputs, after which all of it rounds differently."""

    size: float
    """The most by which an element changes, as a share of its value."""
    seed: int

    @contextlib.contextmanager
    def applied(
        self, model: Any, tokens: torch.Tensor, activations: Iterable[torch.Tensor]
    ) -> Iterator[None]:
        """To the `activations`, and to the model's embeddings of the `tokens`."""
        places: list[tuple[torch.Tensor, Any]] = [(each, ...) for each in activations]
        places += _embeddings(model, tokens)
        kept = [(t, rows, t[rows].clone()) for t, rows in places if _rounds_finely(t)]
        try:
            for tensor, rows, values in kept:
                seeded = torch.Generator(values.device).manual_seed(self.seed)
                factors = torch.empty_like(values, dtype=torch.float32)
                factors.uniform_(1 - self.size, 1 + self.size, generator=seeded)
                tensor[rows] = (values * factors).to(values.dtype)
            yield
        finally:
            for tensor, rows, values in kept:
                tensor[rows] = values


class Noise:
    """That of one comparison in one mode."""

    def __init__(self, peers: Peers, size: float, growth: int) -> None:
        """Nudges begin at `size`, and grow to `growth` times that, which tips near ties over."""
        doublings = (1 << number // _SAMPLES_A_SIZE for number in range(_SAMPLES))
        self._nudges = [Nudge(size * min(d, growth), seed) for seed, d in enumerate(doublings)]
        self._peers, self._largest = peers, 0.0
        self._medians: deque[float] = deque(maxlen=_REMEMBERED)
        self.exceeded = False
        """On some rank, a row was beyond all that the nudges did to it."""

    @property
    def typical(self) -> float:
        return statistics.median(self._medians) if self._medians else 0

    @property
    def is_useless(self) -> bool:
        """The nudges change nothing, or so much that no fault would show."""
        return bool(self._medians) and not 0 < self.typical <= MOST_NOISE

    def allowed(
        self, errors: torch.Tensor, sample: Callable[[Nudge], torch.Tensor], on_context: Any = False
    ) -> torch.Tensor:
        """Samples only until all `errors` are explained, so a tolerance is never wider than needed.

        A nudge does not reach the KV cache. If that differs too, the rows `on_context` get the
        noise of the most sensitive row so far.
        """
        own = torch.zeros_like(errors)

        def tolerances() -> torch.Tensor:
            floor = own.new_tensor(on_context) * min(self._largest, MOST_NOISE)
            return MARGIN * own.maximum(floor).clamp(min=min(self.typical, MOST_NOISE))

        for nudge in (*self._nudges, None):
            if not self._peers.any((errors > tolerances()).any())[0]:
                break
            if not nudge:
                self.exceeded = True
                break
            moved = sample(nudge)
            moved = moved.masked_fill(moved >= NOT_FINITE, 0)  # NaN is no noise.
            own = own.maximum(moved)
            if len(moved) and nudge.size == self._nudges[0].size:
                self._medians.append(float(moved.median()))
                self._largest = max(self._largest, float(moved.max()))
        return tolerances()


def _embeddings(model: Any, tokens: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each table, and the rows of it that this rank has."""
    for module in model.modules():
        is_a_table = isinstance(module, VocabParallelEmbedding | torch.nn.Embedding)
        if is_a_table and not isinstance(module, ParallelLMHead) and hasattr(module, "weight"):
            shard = getattr(module, "shard_indices", None)
            rows = tokens.long() - (shard.org_vocab_start_index if shard else 0)
            rows = rows[(rows >= 0) & (rows < len(module.weight))].unique()
            yield module.weight.data, rows.to(module.weight.device)


def _rounds_finely(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1
