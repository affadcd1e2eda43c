"""Runs scenarios on vLLM's real engine, and compares their outputs."""

import functools
from collections.abc import Iterable, Iterator

import torch
from msgspec.structs import replace
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import has_compiled_submodule

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import LOADING, EngineFacts, RowError
from cgcheck.core.spec import DrafterShape, ForcedMode
from cgcheck.core.step import Query
from cgcheck.engine import older_vllm
from cgcheck.engine.config import config_of, engine_arguments, named_backend, require_fusions
from cgcheck.engine.drive.cache_reset import CacheReset
from cgcheck.engine.drive.driven_engine import DrivenEngine, Output, Purpose
from cgcheck.engine.drive.exact_steps import run_exact_steps
from cgcheck.engine.drive.page_layouts import page_layouts
from cgcheck.engine.drive.placeholders import as_vllm_pads, pads_new_prompts
from cgcheck.engine.drive.served_steps import ServedSteps
from cgcheck.engine.explain.explainer import Explainer
from cgcheck.engine.inspect.inspector import Inspector, StepFollower
from cgcheck.engine.inspect.recompiles import beyond_the_recompile_limit
from cgcheck.engine.kernels import compiler_of
from cgcheck.engine.models.folders import checkpoints_of
from cgcheck.engine.models.reference import Reference
from cgcheck.engine.models.reference_cache import ReferenceCache
from cgcheck.engine.models.solo_comparison import last_drafts, same_queries
from cgcheck.engine.models.truths import TrueRows, Truths
from cgcheck.engine.observe.backends import layer_backends
from cgcheck.engine.overrides import overrides_of
from cgcheck.engine.ranks import own_gpus
from cgcheck.engine.tensors import row_errors
from cgcheck.graphs.memory import release_spare_memory
from cgcheck.process.channel import Channel
from cgcheck.process.messages import SCENARIO_MARK, Compared, EngineTask, Explain, Explained, Truth
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.tokens import Tokens, Weights

_AGREEMENT = 2
"""Within this many times the rounding noise, an engine vouches for the reference's rows."""


class ScenarioRunner:
    def __init__(
        self, task: EngineTask, channel: Channel, emulated: bool, shared: ReferenceCache | None
    ) -> None:
        spec = task.spec
        self._spec, self._channel, self._shared = spec, channel, shared
        self._worst, self._max_length = 0.0, spec.setup.limits.max_model_len
        channel.enter("load", LOADING)
        arguments = engine_arguments(spec.setup, named_backend(spec), spec.graphs, emulated)
        config = config_of(arguments, spec.setup)
        self._engine = engine = DrivenEngine(
            spec.setup, config, checkpoints_of(spec.setup), channel, emulated, task.scrutiny.dump
        )
        runner = engine.runner
        require_fusions(spec.setup)
        with set_current_vllm_config(config):
            support = get_attn_cg_support(runner.attn_groups, config).min_cg_support.name
        channel.enter("reference", "loading the reference model")
        dtype = config.model_config.dtype
        self._cache = CacheReset(runner.kv_caches, engine.core.scheduler.kv_cache_manager, dtype)
        layouts = page_layouts(engine)
        self._inspector = Inspector(engine.recorder, channel, layouts, self._cache.reserved)
        self._truths = truths = Truths(engine, self._cache)
        groups = runner.kv_cache_config.kv_cache_groups
        invariant = envs.VLLM_BATCH_INVARIANT and not emulated  # The CPU's own kernels are not.
        self.facts = EngineFacts(
            graph_support=support,
            resolved_graphs=runner.cudagraph_manager.cudagraph_mode.name,
            noise=truths.noise,
            eager_noise=truths.eager_noise,
            solo_noise=truths.solo_noise,
            no_reference=truths.no_reference,
            selection_noise=truths.selection_noise,
            selects_beyond=getattr(config.model_config.hf_text_config, "index_topk", None) or 0,
            unknown_layouts=tuple(name for name, apart in layouts.items() if apart is None),
            backends=layer_backends(runner, spec.backend, bool(spec.setup.recurrent)),
            compiled_in_capture=engine.recorder.compiled_in_capture,
            rules=older_vllm.rules(),
            block_sizes=tuple(sorted(set(map(older_vllm.block_size, groups)))),
            drafter=engine.drafter.shape if engine.drafter else DrafterShape(),
            drafter_noise=truths.drafter_noise,
            batch_invariant=spec.setup.batch_invariant or invariant,
            ranks=channel.rank.count,
            gpus=own_gpus(),
            has_pieces=compiler_of(config) == "none" or has_compiled_submodule(runner.model),
            overrides=overrides_of(spec.setup, arguments, runner),
        )

    @property
    def captures(self) -> tuple[str, ...]:
        return tuple(self._engine.recorder.replayed_sites)

    def run(self, scenario: Scenario, forced: ForcedMode | None) -> None:
        print(f"{SCENARIO_MARK}scenario {scenario.slug!a}")
        self._engine.forced, scenario = forced, self._playable(scenario)
        tokens = self._tokens(scenario)
        outputs = self._check_against_references(scenario, tokens)
        # Graphs came first: an eager pass could leave the right values in a stale buffer.
        if self._spec.graphs != "NONE" and forced != "eager":
            repeated = self._run_steps(scenario, tokens, "eager repeat")
            with beyond_the_recompile_limit():
                for eager, output in zip(repeated, outputs, strict=True):
                    if list(eager.spans) != list(output.spans):
                        raise BrokenRun("the eager repeat was given other batches")
                    self._compare(output, "eager", eager.rows)
        self._check_against_solo(scenario, tokens, outputs)
        self._engine.downloads.finish()

    def explain(self, asked: Explain) -> None:
        """With other blocks than any earlier pass had, so that none has left the right ones."""

        def run(follower: StepFollower) -> Iterator[Output]:
            self._engine.begin("step")
            self._cache.reset(asked.scenario.seed + 2)
            return run_exact_steps(self._engine, asked.scenario, tokens, follower)

        print(f"{SCENARIO_MARK}scenario {asked.scenario.slug!a}, again in search of a cause")
        asked = replace(asked, scenario=self._playable(asked.scenario))
        tokens = self._tokens(asked.scenario)
        self._channel.send(Explained(asked.step, self._explainer.explain(asked, tokens, run)))

    def _playable(self, scenario: Scenario) -> Scenario:
        if self._spec.setup.vllm_scheduler:
            return scenario
        return as_vllm_pads(scenario, lambda: self._pads_new_prompts)

    @functools.cached_property
    def _pads_new_prompts(self) -> bool:
        return pads_new_prompts(self._engine)

    def _tokens(self, scenario: Scenario) -> Tokens:
        vocabulary, lookahead = self._engine.runner.vocab_size, self.facts.drafter.lookahead
        return Tokens(scenario, vocabulary, self._spec.setup, lookahead)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._engine, self._inspector, self._truths)

    def _check_against_solo(
        self, scenario: Scenario, tokens: Tokens, outputs: list[Output]
    ) -> None:
        solo, of_target = self._truths.solo, [o for o in outputs if o.step.role == "target"]
        if self.facts.solo_noise:
            alone = TrueRows(tokens, scenario.steps, self._max_length, solo.hidden_states)
            for output in of_target:
                self._compare(output, "solo", alone.rows(output.spans))
        if self.facts.drafter_noise:
            for output, rows in last_drafts(solo, tokens, outputs):
                self._compare(output, "solo", rows)
        if self.facts.batch_invariant:
            for output, rows in same_queries(solo, tokens, of_target):
                self._compare(output, "alone", rows)

    def _check_against_references(self, scenario: Scenario, tokens: Tokens) -> list[Output]:
        self._channel.enter("reference", "running the reference model")
        references, shared, truths = self._truths.references, self._shared, []
        for number, reference in enumerate(references):
            compute = functools.partial(self._reference_rows, reference)
            steps = () if number else scenario.steps  # A drafter sees no rejected draft.
            truths.append(TrueRows(tokens, steps, self._max_length, compute))
        torch.accelerator.synchronize()
        release_spare_memory()
        outputs, self._worst = [], 0.0
        for output in self._run_steps(scenario, tokens, "step"):
            outputs.append(output)
            model = 0 if output.step.role == "target" else 1 + output.step.drafter
            if model < len(truths):
                self._compare(output, "reference", truths[model].rows(output.spans))
        # A faulty kernel can overwrite the reference's memory, and that must fail no other engine.
        worst = max(self._channel.gather("the worst row", self._worst))
        if shared and worst <= _AGREEMENT * self.facts.noise and not self._channel.rank.number:
            for reference, truth in zip(references, truths, strict=True):
                shared.put((reference.recipe, truth.sequences, truth.weights), truth.all)
        return outputs

    def _reference_rows(
        self, reference: Reference, sequences: list[list[int]], weights: list[Weights]
    ) -> torch.Tensor:
        rows = self._shared.take((reference.recipe, sequences, weights)) if self._shared else None
        if rows is None:
            return reference.hidden_states(sequences, weights)
        return rows.to(reference.device)

    def _compare(self, output: Output, source: Truth, truth: torch.Tensor) -> None:
        def send(errors: torch.Tensor) -> None:
            worst = tuple(_worst_rows(output.spans, errors.tolist()))
            self._worst = max(self._worst, *(row.error for row in worst))
            self._channel.send(Compared(output.step, source, worst))

        # Transformers has no counterpart for a drafter's sampling state, which ends its rows.
        self._engine.downloads.start(row_errors(output.rows[:, : truth.shape[1]], truth), send)

    def _run_steps(self, scenario: Scenario, tokens: Tokens, purpose: Purpose) -> Iterator[Output]:
        engine = self._engine
        engine.begin(purpose)
        inspector = None if engine.eager_only else self._inspector
        if not self._spec.setup.vllm_scheduler:
            self._cache.reset(scenario.seed + engine.eager_only)
            yield from run_exact_steps(engine, scenario, tokens, inspector)
            return
        served = ServedSteps(engine, scenario, tokens)
        self._reset_caches(served, scenario.seed + engine.eager_only)
        yield from served.run()
        if inspector:
            engine.begin("audit")
            self._reset_caches(served, scenario.seed + 2)
            served.audit(inspector)

    def _reset_caches(self, served: ServedSteps, seed: int) -> None:
        """What a KV connector holds is gone from the GPU, so that it has to load it."""
        if connector := self._engine.connector:
            self._cache.reset(seed + 3)
            served.fill_the_connector(connector)
        self._cache.reset(seed)


def _worst_rows(spans: Iterable[Query], errors: list[float]) -> Iterator[RowError]:
    first = 0
    for span in spans:
        part = errors[first : (first := first + span.count)]
        yield RowError(span.request, span.start + part.index(worst := max(part)), worst)
