"""A scenario as what each request does. It states no lengths, so an edit cannot put them wrong."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.core.limits import Limits
from cgcheck.core.step import IDLE, Pause, Query, Step
from cgcheck.scenarios.long_form import Requests, RequestTable, long_form
from cgcheck.scenarios.scenario import Inputs, Scenario, Share
from cgcheck.scenarios.schedule import schedule

Verb = Literal["decode", "prompt", "pad", "preempt"]


class Action(NamedTuple):
    request: int
    verb: Verb
    tokens: int = 0
    """A decode's include its drafts."""
    rejected: int = 0
    pauses: tuple[Pause, ...] = ()
    """Those before its step. Each of the step's actions has them, so an edit may drop any."""

    @property
    def text(self) -> str:
        if self.verb == "prompt":
            return f"prompt {self.tokens}"
        if self.verb == "pad":
            return f"prompt 1 pad {self.tokens - 1}"
        if self.tokens > 1:
            return f"draft {self.tokens - 1} accept {self.tokens - 1 - self.rejected}"
        return self.verb

    def resized(self, tokens: int) -> "Action":
        return self._replace(tokens=tokens, rejected=min(self.rejected, tokens - 1))

    def length_after(self, length: int) -> int:
        return 0 if self.verb == "preempt" else length + self.tokens - self.rejected


Actions = Sequence[Action]
"""One step. Without actions it is idle."""


class Script(NamedTuple):
    contexts: Mapping[int, int]
    steps: Sequence[Actions]
    shares: Sequence[Share] = ()
    ranks: Mapping[int, int] = {}
    """The data-parallel ranks of the requests. If any has one, the others are on rank 0."""
    inputs: Sequence[Inputs] = ()

    @property
    def requests(self) -> list[int]:
        """In the order in which they first act."""
        return list(dict.fromkeys(action.request for step in self.steps for action in step))

    def lengths_before(self, step: int) -> dict[int, int]:
        lengths = dict(self.contexts)
        for actions in self.steps[:step]:
            for action in actions:
                lengths[action.request] = action.length_after(lengths[action.request])
        return lengths

    def edited(self, edit: Callable[[Action], Action]) -> "Script":
        return self._replace(steps=[list(map(edit, step)) for step in self.steps])

    def renumbered(self, first: int = 0) -> "Script":
        """Forgets the requests that never act."""
        new = {old: number for number, old in enumerate(self.requests, first)}
        return Script(
            {number: self.contexts[old] for old, number in new.items()},
            self.edited(lambda action: action._replace(request=new[action.request])).steps,
            [
                Share(new[share.request], new[share.source], share.tokens)
                for share in self.shares
                if share.request in new and share.source in new
            ],
            {number: self.ranks.get(old, 0) for old, number in new.items() if self.ranks},
            [replace(own, request=new[own.request]) for own in self.inputs if own.request in new],
        )

    def spelt(self) -> tuple[Requests, list[str | dict[str, str]]]:
        """The `requests` and `steps` of the long form."""
        # A TOML writer puts tables after numbers, and the order numbers the requests.
        tables = self.shares or self.ranks or self.inputs
        requests: Requests = {
            f"r{n}": RequestTable(context=size, rank=self.ranks.get(n)) if tables else size
            for n, size in sorted(self.contexts.items())
        }
        for share in self.shares:
            context = self.contexts[share.request]
            requests[f"r{share.request}"] = RequestTable(f"r{share.source}", share.tokens, context)
        for own in self.inputs:
            if isinstance(table := requests[f"r{own.request}"], RequestTable):
                table.pair, table.audio = own.pair, own.audio
        steps: list[str | dict[str, str]] = []
        for step in self.steps:
            steps += [*step[0].pauses, {f"r{a.request}": a.text for a in step}] if step else [IDLE]
        return requests, steps

    def followed_by(self, other: "Script", pauses: tuple[Pause, ...]) -> "Script":
        """`other` begins with a batch."""
        later = other.renumbered(max(self.contexts, default=-1) + 1)
        first = [action._replace(pauses=pauses) for action in later.steps[0]]
        steps = [*self.steps, first, *later.steps[1:]]
        shares, ranks = [*self.shares, *later.shares], {**self.ranks, **later.ranks}
        inputs = [*self.inputs, *later.inputs]
        return Script({**self.contexts, **later.contexts}, steps, shares, ranks, inputs)

    def scenario(self) -> Scenario | None:
        """Goes through the long form, so that a file can hold whatever this gives."""
        tidy = self.renumbered()
        if any(len({action.request for action in step}) < len(step) for step in tidy.steps):
            return None
        try:
            return long_form("explored", *tidy.spelt())
        except BadInput:
            return None


def script_of(scenario: Scenario) -> Script:
    steps = [actions_of(step) for step in scenario.steps]
    ranks = dict(enumerate(scenario.ranks))
    return Script(scenario.contexts, steps, scenario.shares, ranks, scenario.inputs)


def joined(scenarios: Iterable[Scenario], limits: Limits) -> Script:
    """One after another. Contexts become steps, or all requests would be live from the start."""
    contexts: dict[int, int] = {}
    steps: list[Actions] = []
    shares: list[Share] = []
    ranks: dict[int, int] = {}
    inputs: list[Inputs] = []
    for scenario in scenarios:
        starts = dict.fromkeys(scenario.contexts, 0) | {
            s.request: s.tokens for s in scenario.shares
        }
        laid_out = [actions_of(scheduled.step) for scheduled in schedule(scenario, limits)]
        part = script_of(scenario)._replace(contexts=starts, steps=laid_out)
        part = part.renumbered(len(contexts))
        ranks.update(part.ranks)
        contexts.update(part.contexts)
        steps += part.steps
        shares += part.shares
        inputs += part.inputs
    return Script(contexts, steps, shares, ranks, inputs)


def actions_of(step: Step) -> Actions:
    preemptions = (Action(request, "preempt") for request in step.preempted)
    return [a._replace(pauses=step.pauses) for a in (*preemptions, *map(_action, step.queries))]


def _action(query: Query) -> Action:
    verb: Verb = "pad" if query.placeholders else "decode" if query.decode else "prompt"
    return Action(query.request, verb, query.count, query.rejected)
