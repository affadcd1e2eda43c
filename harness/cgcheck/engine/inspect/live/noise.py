"""Gives each row a tolerance from what rounding does to that very row.

In a real model a few rows are ten times as sensitive as the rest, as where an expert is nearly
chosen. One tolerance that is wide enough for those would hide garbage in all others.
"""

import contextlib
import itertools
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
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
    inside: bool = False
    """It also moves each module's output by one rounding step, which takes an uncompiled forward.

    An activation far above the embeddings, as on an attention sink, rounds the same however the
    embeddings change. A fused kernel skips that rounding, and another kernel may tip it over.
    """

    @contextlib.contextmanager
    def applied(
        self, model: Any, tokens: torch.Tensor, activations: Iterable[torch.Tensor]
    ) -> Iterator[None]:
        """To the `activations`, and to the model's embeddings of the `tokens`."""
        places: list[tuple[torch.Tensor, Any]] = [(each, ...) for each in activations]
        places += _embeddings(model, tokens)
        kept = [(t, rows, t[rows].clone()) for t, rows in places if _rounds_finely(t)]
        hook = _output_nudger(self.seed)
        with contextlib.ExitStack() as undo:
            for tensor, rows, values in kept:
                undo.callback(tensor.__setitem__, rows, values)
                tensor[rows] = _moved(values, self.size, self.seed)
            for module in model.modules() if self.inside else ():
                undo.enter_context(module.register_forward_hook(hook))
            yield


class Noise:
    """That of one comparison in one mode."""

    def __init__(self, peers: Peers, size: float, growth: int) -> None:
        """Nudges begin at `size`, and grow to `growth` times that, which tips near ties over.

        The grown ones also go `inside`. That widens every row's tolerance, so they come last.
        """
        doublings = (1 << number // _SAMPLES_A_SIZE for number in range(_SAMPLES))
        self._nudges = [
            Nudge(size * min(d, growth), seed, inside=d > 1) for seed, d in enumerate(doublings)
        ]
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


def _moved(values: torch.Tensor, size: float, seed: int) -> torch.Tensor:
    seeded = torch.Generator(values.device).manual_seed(seed)
    factors = torch.empty_like(values, dtype=torch.float32)
    return (values * factors.uniform_(1 - size, 1 + size, generator=seeded)).to(values.dtype)


def _output_nudger(seed: int) -> Callable[[Any, Any, Any], Any]:
    """A forward hook. Tensor-parallel ranks move what they all have in the same way."""
    seeds = itertools.count(seed, _SAMPLES)

    def move(values: torch.Tensor) -> torch.Tensor:
        if values.dtype not in (torch.float16, torch.bfloat16):  # A scale may have to stay exact.
            return values
        return _moved(values, torch.finfo(values.dtype).eps / 2, next(seeds))

    return lambda _module, _inputs, output: tree_map_only(torch.Tensor, move, output)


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
