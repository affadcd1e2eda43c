"""The solo truth: each request alone, in one eager prefill on an empty cache."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from harness.core.evidence import NOT_FINITE
from harness.core.step import Query, Step
from harness.engine.drive.cache_reset import CacheReset
from harness.engine.drive.driven_engine import DrivenEngine
from harness.engine.drive.exact_steps import run_exact_steps
from harness.engine.inspect.patches import beyond_the_recompile_limit
from harness.engine.models.loading import embedding_tables
from harness.engine.tensors import rounding_type, row_errors
from harness.scenarios.scenario import Scenario
from harness.scenarios.tokens import Tokens

_CALIBRATION_SHAPE = (8, 128)
_CALIBRATION_DECODES = 4


class SoloNoise(NamedTuple):
    """The largest row errors between eager runs of the same tokens."""

    rounding: float
    """The steps are the same too, so a fault in them is on both sides."""
    through_the_cache: float
    """Decodes against one prefill, which need not read the cache. A fault widens this."""


class Solo:
    def __init__(self, engine: DrivenEngine, cache: CacheReset) -> None:
        self._engine, self._cache, self._limits = engine, cache, engine.setup.limits

    def hidden_states(self, sequences: Sequence[list[int]]) -> torch.Tensor:
        """One sequence after another. Only one that a step cannot hold is prefilled in chunks."""
        budget, steps = self._limits.max_num_batched_tokens, []
        for request, length in enumerate(map(len, sequences)):
            chunks = ((start, min(budget, length - start)) for start in range(0, length, budget))
            steps += [Step((Query(request, *chunk, decode=False),)) for chunk in chunks]
        scenario = Scenario("solo", tuple(steps))
        tokens = self._tokens(scenario)
        for request, sequence in enumerate(sequences):
            tokens.of[request][: len(sequence)] = sequence
        return self._run(scenario, tokens)

    def noise(self, lossy_cache: bool) -> SoloNoise:
        limits = self._limits
        count = min(_CALIBRATION_SHAPE[0], limits.max_num_seqs, limits.max_num_batched_tokens)
        length = min(_CALIBRATION_SHAPE[1], limits.max_model_len, limits.cache_tokens // count)
        starts = range(max(0, length - _CALIBRATION_DECODES), max(1, length))
        steps = (Step(tuple(Query(n, at, 1, at > 0) for n in range(count))) for at in starts)
        scenario = Scenario("calibration", tuple(steps))
        tokens = self._tokens(scenario)
        rows = self._run(scenario, tokens)
        with _embeddings_rounded_anew(self._engine.runner) as least:
            rounding = max(least, _largest_error(self._run(scenario, tokens), rows))
        if not lossy_cache:
            return SoloNoise(rounding, rounding)
        alone = self.hidden_states([row[: starts.stop] for row in tokens.of.values()])
        return SoloNoise(rounding, max(rounding, _largest_error(rows, alone)))

    def selection_noise(self) -> float:
        """Only a long context has more keys than are selected, and rounding swaps some of them."""
        length = min(self._limits.max_model_len, self._limits.cache_tokens)
        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(self._engine.runner.vocab_size - 1, (length,), generator=seeded)
        rows = self.hidden_states([tokens.tolist()])
        with _embeddings_rounded_anew(self._engine.runner):
            return _largest_error(self.hidden_states([tokens.tolist()]), rows)

    def _tokens(self, scenario: Scenario) -> Tokens:
        return Tokens(scenario, self._engine.runner.vocab_size, self._engine.setup)

    def _run(self, scenario: Scenario, tokens: Tokens) -> torch.Tensor:
        """The rows of one request after another."""
        self._engine.begin("solo")
        self._cache.reset(scenario.seed)
        parts: dict[int, list[torch.Tensor]] = {request: [] for request in tokens.of}
        with beyond_the_recompile_limit(self._engine.recorder):
            for step, spans, rows in run_exact_steps(self._engine, scenario, tokens, None):
                if step.role == "target":
                    for span, part in zip(spans, rows.split([q.count for q in spans]), strict=True):
                        parts[span.request].append(part)
        return torch.cat([part for of_request in parts.values() for part in of_request])


@contextlib.contextmanager
def _embeddings_rounded_anew(runner: Any) -> Iterator[float]:
    """After that, all that follows rounds differently too. Gives the largest relative change."""
    tables = [(table, table.clone()) for table in embedding_tables(runner.model)]
    most = torch.finfo(rounding_type(runner.model_config.dtype)).eps / 2
    seeded = torch.Generator().manual_seed(0)
    with torch.inference_mode():
        for table, _ in tables:
            factors = torch.empty(table.shape).uniform_(1 - most, 1 + most, generator=seeded)
            table.copy_(table * factors.to(table.device))
    yield most
    with torch.inference_mode():
        for table, values in tables:
            table.copy_(values)


def _largest_error(rows: torch.Tensor, truth: torch.Tensor) -> float:
    """NaN is no noise: it fails the cases that have it."""
    errors = row_errors(rows, truth)
    return float(errors.masked_fill(errors >= NOT_FINITE, 0).max())
