"""Runs scenarios on vLLM's real engine, and compares their outputs."""

from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support

from harness.engine import older, patches
from harness.engine.cache import Cache
from harness.engine.channel import Channel
from harness.engine.deep.inspector import Inspector
from harness.engine.exact_player import play_exactly
from harness.engine.messages import SCENARIO_MARK, Compared
from harness.engine.models import model_folder
from harness.engine.reference import Reference, Truth, row_errors
from harness.engine.served_player import play_served
from harness.engine.shelf import Shelf
from harness.engine.stage import Output, Stage
from harness.engine.tokens import Tokens
from harness.errors import BrokenRun
from harness.evidence import EngineFacts, RowError
from harness.graphs.memory import release_spare_memory
from harness.scenario import Query, Scenario
from harness.spec import EngineSpec

_AGREEMENT = 2
"""Within this many times the rounding noise, an engine vouches for the reference's rows."""


class Driver:
    def __init__(
        self, spec: EngineSpec, channel: Channel, emulated: bool, shelf: Shelf | None
    ) -> None:
        self._spec = spec
        self._shelf = shelf
        self._worst = 0.0
        self._channel = channel
        channel.enter("loading the model", "error")
        self._stage = stage = Stage(spec, channel, emulated)
        runner, config = stage.runner, stage.config
        with set_current_vllm_config(config):
            claim = get_attn_cg_support(runner.attn_groups, config).min_cg_support.name
        channel.enter("loading the reference model", "error")
        self._check_recurrent_backend()
        dtype = config.model_config.dtype
        self._cache = Cache(runner.kv_caches, stage.core.scheduler.kv_cache_manager, dtype)
        self._inspector = None if spec.setup.own_scheduler else Inspector(stage)
        models = filter(None, (spec.setup.model, spec.setup.drafter))
        longest = spec.setup.limits.max_model_len
        self._references = [Reference(model_folder(m), runner.device, longest) for m in models]
        cache_dtype = config.cache_config.cache_dtype
        groups = runner.kv_cache_config.kv_cache_groups
        self.facts = EngineFacts(
            claim=claim,
            resolved_graphs=runner.cudagraph_manager.cudagraph_mode.name,
            noise=max(reference.noise(dtype, cache_dtype) for reference in self._references),
            compiled_in_capture=stage.recorder.compiled_in_capture,
            rules=older.rules(),
            block_sizes=tuple(sorted(set(map(older.block_size, groups)))),
        )

    def run(self, scenario: Scenario) -> None:
        print(f"{SCENARIO_MARK}scenario {scenario.slug!a}")
        self._channel.enter("running the reference model", "error")
        tokens = Tokens(scenario, self._stage.runner.vocab_size, 1 + self._spec.setup.drafts)
        truths = [Truth(self._references[0], tokens, scenario.steps, self._shelf)]
        truths += [Truth(drafter, tokens, (), self._shelf) for drafter in self._references[1:]]
        torch.accelerator.synchronize()
        release_spare_memory()
        outputs, self._worst = [], 0.0
        for output in self._play(scenario, tokens, eagerly=False):
            outputs.append(output)
            self._compare(output, "reference", truths[output.of_drafter].rows(output.spans))
        # A faulty kernel can overwrite the reference's memory, and that must fail no other engine.
        if self._worst <= _AGREEMENT * self.facts.noise:
            for truth in truths:
                truth.share()
        if self._spec.graphs == "NONE":
            return
        # Graphs came first: an eager pass could leave the right values in a stale buffer.
        repeated = self._play(scenario, tokens, eagerly=True)
        with patches.beyond_the_recompile_limit(self._stage.recorder):
            for eager, output in zip(repeated, outputs, strict=True):
                if list(eager.spans) != list(output.spans):
                    raise BrokenRun("the eager repeat was given other batches")
                self._compare(output, "eager", eager.rows)

    def _compare(
        self, output: Output, source: Literal["eager", "reference"], truth: torch.Tensor
    ) -> None:
        def send(errors: torch.Tensor) -> None:
            worst = tuple(_worst_rows(output.spans, errors.tolist()))
            self._worst = max(self._worst, *(row.error for row in worst))
            self._channel.send(Compared(output.label, source, worst))

        self._stage.downloads.start(row_errors(output.rows, truth), send)

    def _play(self, scenario: Scenario, tokens: Tokens, eagerly: bool) -> Iterator[Output]:
        self._stage.recorder.eager_only = eagerly
        self._cache.reset(scenario.seed + eagerly)
        if self._spec.setup.own_scheduler:
            return play_served(self._stage, scenario, tokens)
        return play_exactly(self._stage, scenario, tokens, None if eagerly else self._inspector)

    def _check_recurrent_backend(self) -> None:
        """The model picks it, so a pass would otherwise say nothing about the backend named."""
        if name := self._spec.setup.recurrent:
            wanted = MambaAttentionBackendEnum[name].get_class()
            groups = (group for groups in self._stage.runner.attn_groups for group in groups)
            if not any(issubclass(group.backend, wanted) for group in groups):
                raise BrokenRun(f"no layer of the setup's model uses {name}")


def _worst_rows(spans: Iterable[Query], errors: list[float]) -> Iterator[RowError]:
    first = 0
    for span in spans:
        part = errors[first : (first := first + span.count)]
        yield RowError(span.request, span.start + part.index(worst := max(part)), worst)
