"""Lets vLLM's own scheduler pick the batches, with steps in flight as on a server."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from harness.core.errors import BrokenRun
from harness.core.evidence import StepEvidence
from harness.core.step import StepId
from harness.engine.drive.driven_engine import DrivenEngine, Output
from harness.engine.drive.sampler import forced_samples, new_request
from harness.scenarios.scenario import Scenario
from harness.scenarios.tokens import Tokens

_LEAST_OUTPUT = 2
"""A request then ends in a decode, and so does the scenario."""
_MOST_EMPTY_TURNS = 100


def run_served_steps(engine: DrivenEngine, scenario: Scenario, tokens: Tokens) -> Iterator[Output]:
    """Only the end says how many steps there were, so the evidence waits until then."""
    core, states = engine.core, engine.runner.req_states
    seen: list[StepEvidence] = []
    rows: list[torch.Tensor] = []

    def sample(hidden_states: torch.Tensor, batch: Any, grammar: Any) -> Any:
        step, samples = seen[-1].step, []
        for query in step.queries:
            prompt = states.prefill_len.np[states.req_id_to_index[str(query.request)]]
            samples.append([tokens.of[query.request][query.end]] if query.end >= prompt else [])
        rows.append(hidden_states[: step.tokens].clone())
        return forced_samples(samples, [0] * len(samples), hidden_states.device)

    engine.runner.sample = sample
    if engine.setup.images:  # The solo truth frees embeddings that the scheduler counts on.
        core.reset_encoder_cache()
    arrivals = _arrivals(scenario, engine.setup.limits.max_model_len)
    with engine.recorder.following(seen.append, int):
        for turn in itertools.count():
            if not (arrivals or core.scheduler.has_requests() or core.batch_queue):
                break
            if turn > len(seen) + 2 * len(scenario.steps) + _MOST_EMPTY_TURNS:
                raise BrokenRun("vLLM's scheduler keeps requests that it does not run")
            engine.enter(StepId(len(seen) + 1))
            for request, prompt, output in arrivals.pop(turn, ()):
                core.add_request(new_request(engine, tokens, request, prompt, output))
            if core.scheduler.has_requests() or core.batch_queue:
                engine.stall()
                core.post_step(core.step_fn()[1])
    torch.accelerator.synchronize()
    for evidence, hidden_states in zip(seen, rows, strict=True):
        evidence.id = replace(evidence.id, count=len(seen))
        engine.send_evidence(evidence)
        yield Output(evidence.id, evidence.step.queries, hidden_states)
    engine.downloads.finish()


def _arrivals(scenario: Scenario, max_length: int) -> dict[int, list[tuple[int, int, int]]]:
    """By step, the requests that first appear in it, with the sizes of their prompt and output."""
    first: dict[int, int] = {}
    prompts: dict[int, int] = {}
    lengths: dict[int, int] = {}
    for number, step in enumerate(scenario.steps):
        for query in step.queries:
            first.setdefault(query.request, number)
            lengths[query.request] = query.end
            if query.decode:
                prompts.setdefault(query.request, query.start)
    arrivals = defaultdict(list)
    for request, length in lengths.items():
        prompt = min(prompts.get(request, length), max_length - _LEAST_OUTPUT)
        arrivals[first[request]].append((request, prompt, max(length - prompt + 1, _LEAST_OUTPUT)))
    return dict(arrivals)
