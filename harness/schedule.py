"""Lays a scenario out for one engine: the contexts first, and requests leaving when done."""

from msgspec import Struct

from harness.errors import BadInput
from harness.scenario import Query, Scenario, Step
from harness.spec import Limits


class Turn(Struct, frozen=True):
    """A step, with what the scheduler has to know about it."""

    label: str
    step: Step
    prompt_lengths: dict[int, int]
    """For each request with a prompt chunk here, where that prompt ends."""
    leaving: tuple[int, ...]


def schedule(scenario: Scenario, limits: Limits) -> list[Turn]:
    contexts = _context_steps(scenario, limits.max_num_batched_tokens)
    labels = [f"context {n} of {len(contexts)}" for n in range(1, len(contexts) + 1)]
    labels += [f"step {n} of {len(scenario.steps)}" for n in range(1, len(scenario.steps) + 1)]
    turns = []
    prompt_ends: dict[int, int] = {}
    later: set[int] = set()
    for label, step in reversed(list(zip(labels, [*contexts, *scenario.steps], strict=True))):
        prompts = {}
        for query in step.queries:
            if query.decode:
                prompt_ends.pop(query.request, None)
            else:
                prompts[query.request] = prompt_ends.setdefault(query.request, query.end)
        leaving = tuple(query.request for query in step.queries if query.request not in later)
        later.update(leaving)
        turns.append(Turn(label, step, prompts, leaving))
    return turns[::-1]


def check_limits(scenario: Scenario, limits: Limits) -> None:
    """Refuses a scenario that an engine with these limits cannot run."""

    def within(amount: int, what: str, limit: str, where: str) -> None:
        if amount > getattr(limits, limit):
            raise BadInput(
                f"scenario {scenario.name[:200]!r}, {where}: {amount} {what}, "
                f"and the engine's {limit} is {getattr(limits, limit)}"
            )

    for number, step in enumerate(scenario.steps, 1):
        longest = max((query.end for query in step.queries), default=0)
        within(len(step.queries), "requests", "max_num_seqs", f"step {number}")
        within(longest, "tokens in one request", "max_model_len", f"step {number}")
        within(step.tokens, "new tokens", "max_num_batched_tokens", f"step {number}")
    live: dict[int, int] = {}
    for turn in schedule(scenario, limits):
        live.update((query.request, query.end) for query in turn.step.queries)
        within(len(live), "live requests, with those that wait", "max_num_seqs", turn.label)
        within(sum(live.values()), "tokens in the cache", "cache_tokens", turn.label)
        for request in turn.leaving:
            del live[request]


def _context_steps(scenario: Scenario, budget: int) -> list[Step]:
    batches: list[list[Query]] = []
    room = 0
    for request, length in scenario.contexts.items():
        start = 0
        while start < length:
            if room == 0:
                batches.append([])
                room = budget
            count = min(room, length - start)
            batches[-1].append(Query(request, start, count, decode=False))
            start, room = start + count, room - count
    return [Step(tuple(queries)) for queries in batches]
