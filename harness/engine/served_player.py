"""Lets vLLM's own scheduler pick the batches, with steps in flight as on a server."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from harness.engine.sampler import forced_samples, new_request
from harness.engine.stage import Output, Stage
from harness.engine.tokens import Tokens
from harness.errors import BrokenRun
from harness.evidence import StepEvidence
from harness.scenario import Query, Scenario, Step

_LEAST_OUTPUT = 2
"""A request then ends in a decode, and so does the scenario."""
_MOST_EMPTY_TURNS = 100


def play_served(stage: Stage, scenario: Scenario, tokens: Tokens) -> Iterator[Output]:
    """Only the end says how many steps there were, so the evidence waits until then."""
    core, runner = stage.core, stage.runner
    seen: list[tuple[Step, torch.Tensor, StepEvidence | None]] = []

    def sample(hidden_states: torch.Tensor, batch: Any, grammar: Any) -> Any:
        states, queries, samples = runner.req_states, [], []
        for name, count in zip(batch.req_ids, batch.num_scheduled_tokens.tolist(), strict=True):
            slot = states.req_id_to_index[name]
            start, prompt = int(states.num_computed_tokens_np[slot]), states.prefill_len.np[slot]
            queries.append(query := Query(int(name), start, count, decode=bool(start >= prompt)))
            samples.append([tokens.of[query.request][query.end]] if query.end >= prompt else [])
        step = Step(tuple(queries))
        seen.append((step, hidden_states[: step.tokens].clone(), stage.evidence("", step)))
        return forced_samples(samples, [0] * len(samples), hidden_states.device)

    runner.sample = sample
    arrivals = _arrivals(scenario, stage.limits.max_model_len)
    for turn in itertools.count():
        if not (arrivals or core.scheduler.has_requests() or core.batch_queue):
            break
        if turn > len(seen) + 2 * len(scenario.steps) + _MOST_EMPTY_TURNS:
            raise BrokenRun("vLLM's scheduler keeps requests that it does not run")
        stage.enter(f"step {len(seen) + 1} of vLLM's own scheduler")
        for request, prompt, output in arrivals.pop(turn, ()):
            core.add_request(new_request(core, str(request), tokens.of[request][:prompt], output))
        if core.scheduler.has_requests() or core.batch_queue:
            stage.stall()
            core.post_step(core.step_fn()[1])
    torch.accelerator.synchronize()
    for number, (step, rows, evidence) in enumerate(seen, 1):
        label = f"step {number} of {len(seen)}"
        if evidence:
            stage.channel.send(replace(evidence, label=label))
        yield Output(label, step.queries, rows)
    stage.downloads.finish()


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
