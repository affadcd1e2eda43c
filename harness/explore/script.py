"""A scenario as what each request does. It states no lengths, so an edit cannot put them wrong."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from harness.errors import BadInput
from harness.long_form import Requests, Sharer, long_form
from harness.scenario import IDLE, Query, Scenario, Share, Step
from harness.schedule import schedule
from harness.spec import Limits

Verb = Literal["decode", "prompt", "preempt"]


class Act(NamedTuple):
    request: int
    verb: Verb
    tokens: int = 0
    """A decode's include its drafts."""
    rejected: int = 0

    @property
    def text(self) -> str:
        if self.verb == "prompt":
            return f"prompt {self.tokens}"
        if self.tokens > 1:
            return f"draft {self.tokens - 1} accept {self.tokens - 1 - self.rejected}"
        return self.verb

    def length_after(self, length: int) -> int:
        return 0 if self.verb == "preempt" else length + self.tokens - self.rejected


Acts = Sequence[Act]
"""One step. Without acts it is idle."""


class Script(NamedTuple):
    contexts: Mapping[int, int]
    steps: Sequence[Acts]
    shares: Sequence[Share] = ()

    @property
    def requests(self) -> list[int]:
        """In the order in which they first act."""
        return list(dict.fromkeys(act.request for step in self.steps for act in step))

    def lengths_before(self, step: int) -> dict[int, int]:
        lengths = dict(self.contexts)
        for acts in self.steps[:step]:
            for act in acts:
                lengths[act.request] = act.length_after(lengths[act.request])
        return lengths

    def renumbered(self, first: int = 0) -> "Script":
        """Forgets the requests that never act."""
        new = {old: number for number, old in enumerate(self.requests, first)}
        return Script(
            {number: self.contexts[old] for old, number in new.items()},
            [[act._replace(request=new[act.request]) for act in step] for step in self.steps],
            [
                Share(new[share.request], new[share.source], share.tokens)
                for share in self.shares
                if share.request in new and share.source in new
            ],
        )

    def spelt(self) -> tuple[Requests, list[str | dict[str, str]]]:
        """The `requests` and `steps` of the long form."""
        requests: Requests = {f"r{n}": self.contexts[n] for n in sorted(self.contexts)}
        for share in self.shares:
            context = self.contexts[share.request]
            requests[f"r{share.request}"] = Sharer(f"r{share.source}", share.tokens, context)
        return requests, [{f"r{a.request}": a.text for a in step} or IDLE for step in self.steps]

    def scenario(self) -> Scenario | None:
        """Goes through the long form, so that a file can hold whatever this gives."""
        tidy = self.renumbered()
        if any(len({act.request for act in step}) < len(step) for step in tidy.steps):
            return None
        try:
            return long_form("explored", *tidy.spelt())
        except BadInput:
            return None


def script_of(scenario: Scenario) -> Script:
    return Script(scenario.contexts, [_acts(step) for step in scenario.steps], scenario.shares)


def joined(scenarios: Iterable[Scenario], limits: Limits) -> Script:
    """One after another. Contexts become steps, or all requests would be live from the start."""
    contexts: dict[int, int] = {}
    steps: list[Acts] = []
    shares: list[Share] = []
    for scenario in scenarios:
        starts = dict.fromkeys(scenario.contexts, 0) | {
            s.request: s.tokens for s in scenario.shares
        }
        turns = [_acts(turn.step) for turn in schedule(scenario, limits)]
        part = Script(starts, turns, scenario.shares).renumbered(len(contexts))
        contexts.update(part.contexts)
        steps += part.steps
        shares += part.shares
    return Script(contexts, steps, shares)


def _acts(step: Step) -> Acts:
    return [*(Act(request, "preempt") for request in step.preempted), *map(_act, step.queries)]


def _act(query: Query) -> Act:
    return Act(query.request, "decode" if query.decode else "prompt", query.count, query.rejected)
