"""Asks vLLM's scheduler whether it pads a new prompt of one token with placeholder drafts.

A vLLM that has given this up need not compute such a batch, so a scenario must not force it.
"""

from collections.abc import Callable

from msgspec.structs import replace
from vllm.v1.request import RequestStatus

from cgcheck.core.step import Query
from cgcheck.engine.drive.driven_engine import DrivenEngine
from cgcheck.engine.drive.sampler import new_request
from cgcheck.scenarios.scenario import Scenario, short_form
from cgcheck.scenarios.tokens import Tokens

_PROMPTS = short_form(None, ["2q1"])
_OUTPUT = 8


def pads_new_prompts(engine: DrivenEngine) -> bool:
    """It schedules one beside a decode, and runs neither."""
    scheduler = engine.core.scheduler
    tokens = Tokens(_PROMPTS, engine.runner.vocab_size, engine.setup)
    running, new = (new_request(engine, tokens, number, 1, _OUTPUT) for number in (0, 1))
    scheduler.add_request(running)
    scheduler.schedule()
    running.append_output_token_ids(tokens.of[0][1])
    scheduler.add_request(new)
    counts = scheduler.schedule().num_scheduled_tokens
    scheduler.finish_requests([running.request_id, new.request_id], RequestStatus.FINISHED_ABORTED)
    scheduler.schedule()  # It hands on what the runner would have to forget.
    return bool(counts != dict.fromkeys([running.request_id, new.request_id], 1))


def as_vllm_pads(scenario: Scenario, pads: Callable[[], bool]) -> Scenario:
    """`pads` is asked only if the scenario pads a new prompt."""

    def plain(query: Query) -> Query:
        return query if query.start else query.without_placeholders

    steps = tuple(replace(s, queries=tuple(map(plain, s.queries))) for s in scenario.steps)
    return scenario if steps == scenario.steps or pads() else replace(scenario, steps=steps)
