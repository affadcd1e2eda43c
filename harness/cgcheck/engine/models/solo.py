"""The solo truth: each request alone, in one eager prefill on an empty cache."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from cgcheck.core.evidence import NOT_FINITE
from cgcheck.core.step import Query, Step
from cgcheck.engine.drive.cache_reset import CacheReset
from cgcheck.engine.drive.driven_engine import DrivenEngine, Output
from cgcheck.engine.drive.exact_steps import run_exact_steps
from cgcheck.engine.inspect.recompiles import beyond_the_recompile_limit
from cgcheck.engine.models.loading import embedding_tables
from cgcheck.engine.tensors import rounding_type, row_errors
from cgcheck.scenarios.prefills import prefills
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.tokens import Tokens, Weights

_T = TypeVar("_T")
_CALIBRATION_REQUESTS, _CALIBRATION_DECODES = 8, 4
_EMULATED_REQUESTS = 2
"""The interpreter takes seconds for each. Only a lossy cache's errors need more rows to show."""
_CALIBRATION_LENGTH, _DRAFTER_S_LENGTH = 128, 24
"""A drafter has rows only after each step, so a longer prompt would add none."""
_FP8_QUERIES = 0.06
"""What rounding the queries to fp8 does to a row. A decode kernel may, where a prefill does not."""


class SoloNoise(NamedTuple):
    """The largest row errors between eager runs of the same tokens."""

    rounding: float
    """The steps are the same too, so a fault in them is on both sides."""
    through_the_cache: float
    """The last tokens against one prefill, which need not read the cache."""


_Measure = Callable[[Scenario, Tokens, bool], SoloNoise]


class Solo:
    def __init__(self, engine: DrivenEngine, cache: CacheReset) -> None:
        self._engine, self._cache, self._limits = engine, cache, engine.setup.limits

    def of_all_ranks(self, by_request: dict[int, _T]) -> dict[int, _T]:
        """Data-parallel ranks have requests of their own, and each runs those of all alone."""
        parts = self._engine.channel.gather("solo requests", by_request)
        return {request: value for part in parts for request, value in part.items()}

    def hidden_states(
        self, sequences: Sequence[list[int]], weights: Sequence[Weights] = ()
    ) -> torch.Tensor:
        """One sequence after another, each with its weights."""
        rows: dict[int, torch.Tensor] = {}
        checkpoints = [each.checkpoint for each in weights] or [0] * len(sequences)
        for checkpoint in sorted(set(checkpoints)):
            alike = {n: row for n, row in enumerate(sequences) if checkpoints[n] == checkpoint}
            scenario = self._prefills({n: len(row) for n, row in alike.items()})
            tokens = self._tokens(scenario)
            for request, sequence in alike.items():
                tokens.of[request][: len(sequence)] = sequence
            tokens.weights |= enumerate(weights)
            with self._engine.pauses.holding(checkpoint):
                rows |= _by_request(self._outputs(scenario, tokens), of_target=True)
        return torch.cat([rows[request] for request in sorted(rows)])

    def drafts(self, tokens: Tokens, lengths: Mapping[int, int]) -> dict[int, torch.Tensor]:
        """By request, the rows of the drafts that follow a prefill of this many of its tokens."""
        return _by_request(self._outputs(self._prefills(lengths), tokens), of_target=False)

    def same_queries(self, tokens: Tokens, queries: Iterable[Query]) -> torch.Tensor:
        """The rows of one request's queries, each in a step of its own."""
        steps = [Step((q,), (q.request,) * (n > 0 == q.start)) for n, q in enumerate(queries)]
        outputs = self._outputs(Scenario("alone", tuple(steps)), tokens)
        return torch.cat([output.rows for output in outputs if output.step.is_scenario_step])

    def noise(self, lossy_cache: bool) -> SoloNoise:
        return self._least_noise(self._target_noise, _CALIBRATION_LENGTH, lossy_cache)

    def drafter_noise(self, lossy_cache: bool) -> SoloNoise:
        return self._least_noise(self._drafter_noise, _DRAFTER_S_LENGTH, lossy_cache)

    def _least_noise(self, measure: _Measure, length: int, lossy_cache: bool) -> SoloNoise:
        """A fault in reading a lossy cache looks like its loss, and would widen the tolerance.

        So the last tokens are run both as decodes and as one prompt chunk, and the better counts.
        """

        def noise(decodes: bool) -> SoloNoise:
            scenario = self._calibration(length, lossy_cache, decodes)
            return measure(scenario, self._tokens(scenario), lossy_cache)

        if not lossy_cache:
            return noise(decodes=True)
        of_decodes, of_a_chunk = noise(decodes=True), noise(decodes=False)
        print(f"Noise of decodes: {of_decodes}; of a chunk: {of_a_chunk}")
        extra = _FP8_QUERIES if "fp8" in self._engine.runner.cache_config.cache_dtype else 0
        bounds = (math.hypot(each, extra) for each in of_a_chunk)
        return SoloNoise(*map(min, of_decodes, bounds))

    def _target_noise(self, scenario: Scenario, tokens: Tokens, lossy_cache: bool) -> SoloNoise:
        rows = self._run(scenario, tokens)
        with _embeddings_rounded_anew(self._engine.runner) as least:
            rounding = max(least, _largest_error(self._run(scenario, tokens), rows))
        if not lossy_cache:
            return SoloNoise(rounding, rounding)
        length = scenario.steps[-1].queries[0].end
        alone = self.hidden_states(
            [row[:length] for row in tokens.of.values()], [*tokens.weights.values()]
        )
        return SoloNoise(rounding, max(rounding, _largest_error(rows, alone)))

    def _drafter_noise(self, scenario: Scenario, tokens: Tokens, lossy_cache: bool) -> SoloNoise:
        rows = _by_request(self._outputs(scenario, tokens), of_target=False)
        with _embeddings_rounded_anew(self._engine.runner) as least:
            others = [_by_request(self._outputs(scenario, tokens), of_target=False)]
        if lossy_cache:
            others.append(
                self.drafts(tokens, {q.request: q.end for q in scenario.steps[-1].queries})
            )
        errors = [
            max([least, *(_largest_error(rows[n][-len(part) :], part) for n, part in each.items())])
            for each in others
        ]
        return SoloNoise(errors[0], max(errors))

    def selection_noise(self) -> float:
        """Only a long context has more keys than are selected, and rounding swaps some of them."""
        length = min(self._limits.max_model_len, self._limits.cache_tokens)
        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(self._engine.runner.vocab_size - 1, (length,), generator=seeded)
        rows = self.hidden_states([tokens.tolist()])
        with _embeddings_rounded_anew(self._engine.runner):
            return _largest_error(self.hidden_states([tokens.tolist()]), rows)

    def _calibration(self, length: int, lossy_cache: bool, decodes: bool) -> Scenario:
        """A few tokens on a context, as decodes or as one chunk, with room for drafts behind."""
        limits = self._limits
        emulated = self._engine.runner.device.type == "cpu"
        most = _EMULATED_REQUESTS if emulated and not lossy_cache else _CALIBRATION_REQUESTS
        count = min(most, limits.max_num_seqs, limits.max_num_batched_tokens)
        room = limits.max_model_len - (1 + self._engine.setup.drafts) * bool(self._engine.drafter)
        length = min(length, room, limits.cache_tokens // count)
        if (kind := self._engine.setup.kind).pooling and kind.whole_prompts:
            return prefills(dict.fromkeys(range(count), length), limits, together=False)
        starts = range(max(0, length - _CALIBRATION_DECODES), max(1, length))
        size = 1 if decodes else min(len(starts), limits.max_num_batched_tokens // count)
        spans = ((at, min(size, starts.stop - at), decodes and at > 0) for at in starts[::size])
        steps = (Step(tuple(Query(n, *span) for n in range(count))) for span in spans)
        return Scenario("calibration", tuple(steps))

    def _prefills(self, lengths: Mapping[int, int]) -> Scenario:
        return prefills(lengths, self._limits, together=not self._engine.setup.adapters)

    def _tokens(self, scenario: Scenario) -> Tokens:
        return Tokens(scenario, self._engine.runner.vocab_size, self._engine.setup)

    def _run(self, scenario: Scenario, tokens: Tokens) -> torch.Tensor:
        """The rows of one request after another."""
        rows = _by_request(self._outputs(scenario, tokens), of_target=True)
        return torch.cat([rows[request] for request in sorted(tokens.of)])

    def _outputs(self, scenario: Scenario, tokens: Tokens) -> list[Output]:
        self._engine.begin("solo")
        self._cache.reset(scenario.seed)
        with beyond_the_recompile_limit():
            return list(run_exact_steps(self._engine, scenario, tokens, None))


def _by_request(outputs: Iterable[Output], of_target: bool) -> dict[int, torch.Tensor]:
    parts = defaultdict(list)
    for step, spans, rows in outputs:
        if (step.role == "target") == of_target:
            for span, part in zip(spans, rows.split([q.count for q in spans]), strict=True):
                parts[span.request].append(part)
    return {request: torch.cat(of_request) for request, of_request in parts.items()}


@contextlib.contextmanager
def _embeddings_rounded_anew(runner: Any) -> Iterator[float]:
    """After that, all that follows rounds differently too. Gives the largest relative change."""
    models = filter(None, (runner.model, getattr(runner.speculator, "model", None)))
    distinct = {id(table): table for model in models for table in embedding_tables(model)}
    tables = [(table, table.clone()) for table in distinct.values()]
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
