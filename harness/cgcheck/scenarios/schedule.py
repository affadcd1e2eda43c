"""Lays a scenario out for one engine: the contexts first, and requests leaving when done."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.limits import Limits
from cgcheck.core.step import Query, Step, StepId
from cgcheck.scenarios.pauses import stretches
from cgcheck.scenarios.placement import placement
from cgcheck.scenarios.scenario import Scenario


class ScheduledStep(Struct, frozen=True):
    """A step, with what the scheduler has to know about it."""

    id: StepId
    step: Step
    prompt_lengths: dict[int, int]
    """For each request with a prompt chunk here, where that prompt ends."""
    leaving: tuple[int, ...]

    def split(self, homes: Mapping[int, int], ranks: int) -> list["ScheduledStep"]:
        """The part of each data-parallel rank."""
        return [
            replace(self, step=batch, leaving=tuple(n for n in self.leaving if homes[n] == rank))
            for rank, batch in enumerate(self.step.split(homes, ranks))
        ]


def schedule(scenario: Scenario, limits: Limits) -> Sequence[ScheduledStep]:
    """The steps that an engine runs for it. They are laid out once, and all callers share them."""
    layouts: dict[int, Sequence[ScheduledStep]] = scenario.layouts
    if (budget := limits.max_num_batched_tokens) not in layouts:
        layouts[budget] = _laid_out(scenario, budget)
    return layouts[budget]


def _laid_out(scenario: Scenario, budget: int) -> list[ScheduledStep]:
    laid_out = []
    prompt_ends: dict[int, int] = {}
    later: set[int] = set()
    for step_id, step in reversed(list(_numbered(scenario, budget))):
        prompts = {}
        for query in step.queries:
            if query.placeholders:
                prompts[query.request] = prompt_ends[query.request] = query.kept
            elif query.decode:
                prompt_ends.pop(query.request, None)
            else:
                prompts[query.request] = prompt_ends.setdefault(query.request, query.end)
        leaving = tuple(query.request for query in step.queries if query.request not in later)
        later.update(leaving, step.preempted)
        for request in step.preempted:
            prompt_ends.pop(request, None)
        laid_out.append(ScheduledStep(step_id, step, prompts, leaving))
    return laid_out[::-1]


def beyond_limits(scenario: Scenario, limits: Limits) -> str | None:
    """Why an engine with these limits cannot run the scenario, if it cannot."""
    for amount, what, limit, where in _demands(scenario, limits):
        if amount > getattr(limits, limit):
            return f"{where}: {amount} {what}, and the engine's {limit} is {getattr(limits, limit)}"
    return None


def _demands(scenario: Scenario, limits: Limits) -> Iterator[tuple[int, str, str, str]]:
    """Lengths come first, because an absurd one would take long to lay out."""
    homes, ranks = placement(scenario, 1), scenario.least_ranks
    for number, whole in enumerate(scenario.steps, 1):
        for step in whole.split(homes, ranks) if ranks > 1 else [whole]:
            longest = max((query.end for query in step.queries), default=0)
            yield len(step.queries), "requests", "max_num_seqs", f"step {number}"
            yield longest, "tokens in one request", "max_model_len", f"step {number}"
            yield step.tokens, "new tokens", "max_num_batched_tokens", f"step {number}"
    laid_out = (
        each.split(homes, ranks) if ranks > 1 else [each] for each in schedule(scenario, limits)
    )
    for of_a_rank in zip(*laid_out, strict=True):
        yield from _live_demands(of_a_rank)


def _live_demands(steps: Iterable[ScheduledStep]) -> Iterator[tuple[int, str, str, str]]:
    live: dict[int, int] = {}
    for scheduled in steps:
        for request in scheduled.step.preempted:
            del live[request]
        live.update((query.request, query.end) for query in scheduled.step.queries)
        yield len(live), "live requests, with those that wait", "max_num_seqs", scheduled.id.label
        yield sum(live.values()), "tokens in the cache", "cache_tokens", scheduled.id.label
        for request in scheduled.leaving:
            del live[request]


def _numbered(scenario: Scenario, budget: int) -> Iterator[tuple[StepId, Step]]:
    """A pause empties the cache, so the contexts of later requests are prefilled after it."""
    parts = stretches(scenario.steps)
    contexts = [context_steps(replace(scenario, steps=tuple(part)), budget) for part in parts]
    counts = {True: sum(map(len, contexts)), False: len(scenario.steps)}
    numbers = {True: itertools.count(1), False: itertools.count(1)}
    for prefills, part in zip(contexts, parts, strict=True):
        for index, step in enumerate([*prefills, *part]):
            context, pauses = index < len(prefills), () if index else part[0].pauses
            yield (
                StepId(next(numbers[context]), counts[context], context),
                replace(step, pauses=pauses),
            )


def context_steps(scenario: Scenario, budget: int, block: int = 1) -> list[Step]:
    """A shared prefix is computed in a step before those that find it in the cache.

    A context is split only at the end of a `block`, which must fit the budget.
    """
    shared = {share.request: share.tokens for share in scenario.shares}
    contexts = scenario.contexts.items()
    own = [(request, 0, length) for request, length in contexts if request not in shared]
    rest = [(request, shared[request], length) for request, length in contexts if request in shared]
    return _prefills(own, budget, block) + _prefills(rest, budget, block)


def _prefills(spans: list[tuple[int, int, int]], budget: int, block: int) -> list[Step]:
    batches: list[list[Query]] = []
    room = 0
    for request, start, length in spans:
        while start < length:
            if room < min(block, length - start):
                batches.append([])
                room = budget
            count = length - start if length - start <= room else room - room % block
            batches[-1].append(Query(request, start, count, decode=False))
            start, room = start + count, room - count
    return [Step(tuple(queries)) for queries in batches]
