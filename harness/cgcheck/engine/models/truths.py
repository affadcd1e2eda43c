"""Which truths judge an engine, how noisy each is, and their rows for a scenario."""

from collections.abc import Callable, Iterable

import torch
from vllm import envs

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import TOO_NOISY
from cgcheck.core.step import Query, Step
from cgcheck.engine import older_vllm
from cgcheck.engine.drive.cache_reset import CacheReset
from cgcheck.engine.drive.checkpoints import Checkpoints
from cgcheck.engine.drive.driven_engine import DrivenEngine
from cgcheck.engine.models.cache_precision import CachePrecision, cache_precision
from cgcheck.engine.models.folders import model_folder
from cgcheck.engine.models.reference import Reference
from cgcheck.engine.models.solo import Solo
from cgcheck.scenarios.tokens import Tokens, Weights

_MOST_NOISE = 0.2
"""With more, a wrong key could hide within the tolerance."""
_LEAST_CACHE_BITS = 8
_MOST_LOSS = 0.1
"""Of a cache that keeps so many. Transformers loses 0.07 to 0.08 with fp8."""
_Compute = Callable[[list[list[int]], list[Weights]], torch.Tensor]


class Truths:
    """Transformers where it can judge, and the solo truth where it cannot, or only roughly."""

    def __init__(self, engine: DrivenEngine, cache: CacheReset) -> None:
        self.references: list[Reference] = []
        """Of the model, and then of its drafters."""
        self.solo = solo = Solo(engine, cache)
        self.noise = self.eager_noise = self.solo_noise = self.selection_noise = 0.0
        self.drafter_noise = 0.0
        runner = engine.runner
        groups = runner.kv_cache_config.kv_cache_groups
        specs = (spec for group in groups for spec in older_vllm.layer_specs(group).values())
        precision = cache_precision(
            specs, runner.cache_config.cache_dtype, runner.model_config.dtype
        )
        self.no_reference = engine.setup.no_reference or self._load_references(engine, precision)
        lossy_cache = precision.rounded_to is not None
        if self.no_reference or precision.packed:
            if engine.setup.fast_prefill:
                raise BrokenRun("under fast prefill, no prefill has the rows for a solo truth")
            self._add_solo(solo, lossy_cache, precision.bits)
            if engine.setup.sparse:
                self.selection_noise = _bearable(solo.selection_noise())
        if engine.drafter and len(self.references) < 2:
            noise = solo.drafter_noise(lossy_cache)
            self.drafter_noise = max(
                _bearable(noise.rounding), min(noise.through_the_cache, _MOST_NOISE)
            )

    def _load_references(self, engine: DrivenEngine, precision: CachePrecision) -> str:
        """Says why if they cannot judge."""
        if precision.bits < _LEAST_CACHE_BITS:
            return f"the cache keeps only {precision.bits:.2g} bits of a value"
        if envs.VLLM_BATCH_INVARIANT:
            return "VLLM_BATCH_INVARIANT would give it vLLM's kernels"
        setup, runner, models = engine.setup, engine.runner, [engine.checkpoints]
        if setup.drafter and setup.has_draft_model:
            models.append(Checkpoints([model_folder(setup.drafter)]))
        length, causal = setup.limits.max_model_len, setup.kind.attention == "decoder"
        references = [Reference(each, runner.device, length, causal) for each in models]
        noises = [r.noise(runner.model_config.dtype, precision.rounded_to) for r in references]
        if (noise := max(each.against_float32 for each in noises)) > _MOST_NOISE:
            return f"rounding alone moves its rows by more than {_MOST_NOISE}"
        self.references, self.noise = references, noise
        self.eager_noise = max(each.between_kernels for each in noises)
        return ""

    def _add_solo(self, solo: Solo, lossy_cache: bool, bits: float) -> None:
        noise = solo.noise(lossy_cache)
        # The engine has measured these itself, so it must not have the last word.
        most = max(_MOST_LOSS, noise.rounding) if bits >= _LEAST_CACHE_BITS else _MOST_NOISE
        self.solo_noise = min(noise.through_the_cache, self.noise or most)
        self.eager_noise = min(_bearable(noise.rounding), self.eager_noise or _MOST_NOISE)


def _bearable(noise: float) -> float:
    if noise > _MOST_NOISE:
        raise BrokenRun(f"rounding alone moves a row by {noise:.3g}, {TOO_NOISY}")
    return noise


class TrueRows:
    """What one model must compute for one scenario."""

    def __init__(
        self, tokens: Tokens, steps: Iterable[Step], max_length: int, compute: _Compute
    ) -> None:
        # Rejected drafts lead off the request's own sequence, and need one of theirs.
        astray = [
            query
            for step in steps
            for query in step.queries
            if query.rejected and not query.placeholders
        ]
        uncut = (*tokens.of.values(), *map(tokens.through, astray))
        # The tokens that are sampled last may lie beyond a table of positions.
        self.sequences = [sequence[:max_length] for sequence in uncut]
        self.weights = [tokens.weights[n] for n in (*tokens.of, *(q.request for q in astray))]
        self.all = compute(self.sequences, self.weights)
        keys: list[int | Query] = [*tokens.of, *astray]
        self._rows = dict(zip(keys, self.all.split(list(map(len, self.sequences))), strict=True))

    def rows(self, spans: Iterable[Query]) -> torch.Tensor:
        return torch.cat(
            [self._rows[q if q.rejected else q.request][q.start : q.end] for q in spans]
        )
