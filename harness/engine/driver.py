"""Runs scenarios on vLLM's real engine, and records the evidence."""

import random
from collections.abc import Iterator

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support

from harness.engine import patches
from harness.engine.cache import Cache
from harness.engine.channel import Channel
from harness.engine.config import vllm_config
from harness.engine.messages import SCENARIO_MARK, Compared
from harness.engine.models import model_folder
from harness.engine.recorder import Recorder
from harness.engine.reference import Reference, row_errors
from harness.engine.scheduler import ExactScheduler
from harness.evidence import EngineFacts, RowError
from harness.scenario import Scenario, Step
from harness.schedule import Turn, schedule
from harness.spec import EngineSpec

Tokens = dict[int, list[int]]


class Driver:
    def __init__(self, spec: EngineSpec, channel: Channel, emulated: bool) -> None:
        self._spec = spec
        self._channel = channel
        self._recorder = Recorder()
        channel.enter("loading the model", "error")
        patches.install(self._recorder, channel, emulated)
        config = vllm_config(spec.setup, spec.backend, spec.graphs, emulated)
        self._core = EngineCore(config, Executor.get_class(config), False)
        self._runner = runner = self._recorder.runner
        self._synchronize()
        with set_current_vllm_config(config):
            claim = get_attn_cg_support(runner.attn_groups, config).min_cg_support.name
        channel.enter("loading the reference model", "error")
        self._cache = Cache(runner.kv_caches)
        self._reference = Reference(model_folder(spec.setup.model), runner.device)
        self.facts = EngineFacts(
            claim=claim,
            resolved_graphs=runner.cudagraph_manager.cudagraph_mode.name,
            noise=self._reference.noise(config.model_config.dtype),
        )

    def run(self, scenario: Scenario) -> None:
        print(f"{SCENARIO_MARK}scenario {scenario.slug!a}")
        self._channel.enter("running the reference model", "error")
        turns = schedule(scenario, self._spec.setup.limits)
        tokens = _draw_tokens(scenario, self._runner.vocab_size)
        truth = {r: self._reference.hidden_states(row[:-1]) for r, row in tokens.items()}
        self._synchronize()
        outputs = {}
        for index, rows in self._play(turns, tokens, scenario.seed, eagerly=False):
            step = turns[index].step
            outputs[index] = rows
            expected = torch.cat([truth[q.request][q.start : q.end] for q in step.queries])
            self._channel.send(Compared(index, "reference", _worst_rows(step, rows, expected)))
        if self._spec.graphs == "NONE":
            return
        # Graphs came first: an eager pass could leave the right values in a stale buffer.
        for index, rows in self._play(turns, tokens, scenario.seed + 1, eagerly=True):
            errors = _worst_rows(turns[index].step, outputs[index], rows)
            self._channel.send(Compared(index, "eager", errors))

    def _play(
        self, turns: list[Turn], tokens: Tokens, seed: int, eagerly: bool
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields the hidden states of each batch's real tokens, in the order of its queries."""
        executor = self._core.model_executor
        scheduler = ExactScheduler(self._core.scheduler, tokens, seed)
        self._runner.sample = scheduler.sample
        self._recorder.eager_only = eagerly
        self._cache.scramble(seed)
        for index, turn in enumerate(turns):
            during = f"{turn.label}: {turn.step.text[:100]}"
            self._channel.enter(during + (", repeated eagerly" if eagerly else ""), "crash")
            if turn.step.queries:
                executor.execute_model(scheduler.schedule(turn))
            else:
                executor.execute_model(scheduler.farewell())
                executor.execute_dummy_batch()
            if not eagerly:
                # Sent before the GPU is waited for, so that it can explain a crash.
                self._channel.send(self._recorder.evidence(turn.label, turn.step))
            if turn.step.queries:
                rows = self._real_rows(turn.step)
                executor.sample_tokens(None)
                scheduler.finish(turn)
                yield index, rows
            self._synchronize()
        executor.execute_model(scheduler.farewell())

    def _real_rows(self, step: Step) -> torch.Tensor:
        state = self._runner.execute_model_state
        counts = {str(query.request): query.count for query in step.queries}
        order = state.input_batch.req_ids
        parts = state.hidden_states[: step.tokens].split([counts[name] for name in order])
        by_request = dict(zip(order, parts, strict=True))
        return torch.cat([by_request[name] for name in counts])

    def _synchronize(self) -> None:
        torch.accelerator.synchronize()


def _draw_tokens(scenario: Scenario, vocabulary: int) -> Tokens:
    """One more than each request computes, for its last sample. No two requests begin alike."""
    lengths = {query.request: query.end for step in scenario.steps for query in step.queries}
    seeded = random.Random(scenario.seed)
    firsts = seeded.sample(range(vocabulary), vocabulary)
    return {
        request: [firsts[request % vocabulary], *seeded.choices(range(vocabulary), k=length)]
        for request, length in lengths.items()
    }


def _worst_rows(step: Step, rows: torch.Tensor, truth: torch.Tensor) -> tuple[RowError, ...]:
    errors = row_errors(rows, truth).cpu().split([query.count for query in step.queries])
    return tuple(
        RowError(query.request, query.start + int(part.argmax()), float(part.max()))
        for query, part in zip(step.queries, errors, strict=True)
    )
