"""Runs a scenario's own steps, and waits for the GPU after each."""

import functools
from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import replace
from vllm.v1.core.sched.output import SchedulerOutput

from cgcheck.core.step import Query, StepId
from cgcheck.engine.drive.drafter import Drafter
from cgcheck.engine.drive.driven_engine import DrivenEngine, Output
from cgcheck.engine.drive.scheduler import ExactScheduler
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect.inspector import StepFollower
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.schedule import ScheduledStep, schedule
from cgcheck.scenarios.tokens import Tokens


def run_exact_steps(
    engine: DrivenEngine, scenario: Scenario, tokens: Tokens, inspector: StepFollower | None
) -> Iterator[Output]:
    executor = engine.core.model_executor
    scheduler = ExactScheduler(engine, tokens)
    hooks.SAMPLE.replace(scheduler.sample, on=engine.runner)
    if inspector:
        inspector.begin(scenario.seed)
    own_part = engine.own_part(scenario)
    for whole in schedule(scenario, engine.setup.limits):
        scheduled = own_part(whole)
        engine.enter(scheduled.id, scheduled.step)
        if scheduled.step.pauses:
            executor.execute_model(scheduler.release_step())
            engine.pauses.go_through(scheduled.step.pauses)
            if inspector:
                inspector.after_pause()
        output = scheduler.schedule(scheduled)
        if inspector:
            inspector.before_step(scheduled, output, scheduler.blocks(), bool(whole.step.queries))
        executor.execute_model(output)
        if scheduled.step.queries:
            _launched(engine, scheduled, inspector)
            yield _finish(engine, scheduler, scheduled, tokens)
        else:
            engine.run_idle_step(tokens, functools.partial(_launched, engine, scheduled, inspector))
        drafted = list(_drafted(engine, scheduled))
        if inspector:
            spans = [span for output in drafted for span in output.spans]
            finish_inspection(engine, inspector, scheduled.id, spans)
        yield from drafted
        engine.downloads.finish()
        # An earlier stage takes a step's sampled tokens up one step later for each stage.
        for _ in range(engine.setup.ranks.pipeline - 1):
            executor.execute_model(SchedulerOutput.make_empty())
    executor.execute_model(scheduler.last_release_step())


def finish_inspection(
    engine: DrivenEngine, inspector: StepFollower, step: StepId, drafted: Sequence[Query]
) -> None:
    """Follows all of a step's work. `drafted` are the tokens whose rows the drafter has used."""
    inspector.after_step()
    if engine.drafter and engine.channel.on_any_rank("used drafts", drafted):
        first = replace(step, role=engine.drafter.shape.roles[0])
        inspector.after_drafts(first, drafted, functools.partial(_take_rows, engine.drafter))


def _launched(
    engine: DrivenEngine, scheduled: ScheduledStep, inspector: StepFollower | None
) -> None:
    # Sent before the GPU is waited for, so that it can explain a crash.
    engine.send_evidence(engine.recorder.evidence(scheduled.id, scheduled.step))
    if inspector:
        inspector.after_forward()
        engine.enter(scheduled.id, scheduled.step)


def _finish(
    engine: DrivenEngine, scheduler: ExactScheduler, scheduled: ScheduledStep, tokens: Tokens
) -> Output:
    state, by_name = (
        engine.runner.execute_model_state,
        {str(q.request): q for q in scheduled.step.queries},
    )
    hidden_states, inputs = state.hidden_states, state.input_batch
    if splitter := engine.runner.pcp_manager:
        hidden_states, _, inputs = splitter.restore_for_sampling(hidden_states, None)
    batch = [by_name[name] for name in inputs.req_ids]
    output = Output(scheduled.id, *engine.judged_rows(hidden_states, batch, scheduled.step.queries))
    if engine.pool:
        engine.pool()
        scheduler.finish(scheduled)
        return output
    if engine.drafter:
        sampling = {int(name) for name, row in scheduler.sampled.items() if row}
        # Data-parallel ranks skip their drafts only if all of them can.
        drafts = (
            state.num_spec_tokens_to_schedule if engine.setup.ranks.data > 1 else scheduler.drafts
        )
        engine.drafter.prepare(batch, tokens, sampling, drafts)
        for query in batch:
            prompt_length = scheduled.prompt_lengths.get(query.request, 0)
            engine.drafter.read_past_the_prompt(query, prompt_length, tokens)
    sampling_done = engine.core.model_executor.sample_tokens(None, non_block=True)
    if sampling_done.done():
        sampling_done.result()  # Raises now, before the drafter's passes are looked for.
    engine.downloads.afterwards(sampling_done.result)
    scheduler.finish(scheduled)
    return output


def _drafted(engine: DrivenEngine, scheduled: ScheduledStep) -> Iterator[Output]:
    """Sends the evidence of each of the drafter's passes, and gives the rows that count."""
    for role, step, spans, rows in engine.drafter.passes() if engine.drafter else ():
        step_id = replace(scheduled.id, role=role)
        engine.send_evidence(engine.recorder.evidence(step_id, step))
        if spans:
            yield Output(step_id, spans, rows)


def _take_rows(drafter: Drafter) -> torch.Tensor:
    rows = torch.cat([each.rows for each in drafter.passes()])
    drafter.forget()
    return rows
