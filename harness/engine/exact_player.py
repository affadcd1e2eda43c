"""Runs a scenario's own steps, and waits for the GPU after each."""

from collections.abc import Iterator

import torch

from harness.engine.deep.inspector import Inspector
from harness.engine.scheduler import ExactScheduler
from harness.engine.stage import Output, Stage
from harness.engine.tokens import Tokens
from harness.scenario import Scenario
from harness.schedule import Turn, schedule


def play_exactly(
    stage: Stage, scenario: Scenario, tokens: Tokens, inspector: Inspector | None
) -> Iterator[Output]:
    executor = stage.core.model_executor
    scheduler = ExactScheduler(stage.core, stage.runner, tokens)
    stage.runner.sample = scheduler.sample
    if inspector:
        inspector.begin(scenario.seed)
    for turn in schedule(scenario, stage.limits):
        stage.enter(f"{turn.label}: {turn.step.text[:100]}")
        scheduled = scheduler.schedule(turn) if turn.step.queries else scheduler.farewell()
        if inspector:
            inspector.before_step(turn, scheduled, scheduler.blocks())
        executor.execute_model(scheduled)
        if turn.step.queries:
            # Sent before the GPU is waited for, so that it can explain a crash.
            stage.testify(turn.label, turn.step)
            if inspector:
                inspector.after_forward()
            yield from _finish(stage, scheduler, turn, tokens)
        else:
            executor.execute_dummy_batch()
            stage.testify(turn.label, turn.step)
        if inspector:
            inspector.after_step()
        stage.downloads.finish()
    executor.execute_model(scheduler.last_farewell())


def _finish(
    stage: Stage, scheduler: ExactScheduler, turn: Turn, tokens: Tokens
) -> Iterator[Output]:
    state = stage.runner.execute_model_state
    by_name = {str(query.request): query for query in turn.step.queries}
    batch = [by_name[name] for name in state.input_batch.req_ids]
    parts = state.hidden_states[: turn.step.tokens].split([query.count for query in batch])
    rows = dict(zip(batch, parts, strict=True))
    output = Output(turn.label, turn.step.queries, torch.cat([rows[q] for q in turn.step.queries]))
    if stage.drafter:
        stage.drafter.prepare(batch, tokens)
    sampling_done = stage.core.model_executor.sample_tokens(None, non_block=True)
    if sampling_done.done():
        sampling_done.result()  # Raises now, before the drafter's passes are looked for.
    stage.downloads.afterwards(sampling_done.result)
    scheduler.finish(turn)
    yield output
    if stage.drafter:
        sampling = {int(name) for name, row in scheduler.sampled.items() if row}
        for role, step, spans, drafted in stage.drafter.passes(sampling):
            label = f"{turn.label}, the drafter's {role}"
            stage.testify(label, step, role)
            if spans:
                yield Output(label, spans, drafted, of_drafter=True)
