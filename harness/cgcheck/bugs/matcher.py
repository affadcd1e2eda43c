"""Which known bugs a case sets off, and which findings are each one's signature."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from cgcheck.bugs.filters import (
    Forward,
    engine_traits,
    fits,
    forwards_of,
    glob_matches,
    requests_meant,
    step_of,
)
from cgcheck.core.evidence import Evidence
from cgcheck.core.finding import ADDRESSES, DEATHS, Finding
from cgcheck.core.known import KnownBug, StepFilter, Trigger
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.planning.selection import names_engine
from cgcheck.scenarios.scenario import slug_meant_by

CAUSES = (*ADDRESSES, "stale-contents", "frozen-launch")
"""A trigger that lists one of these kinds excuses its other kinds only after it."""
CARRIED_OVER = ("eager", "solo", "reference")
"""These checks compare whole histories, so they also see what an earlier step has cached."""


class _Hit(NamedTuple):
    """A forward that sets a bug off."""

    position: int
    """Its step's place among the case's steps."""
    of_target: bool
    requests: set[int]


class Sighting(NamedTuple):
    """A trigger that a case sets off."""

    bug: KnownBug
    trigger: Trigger
    hits: list[_Hit] | None
    """None if the trigger names no kind of step, and so means the engine's start too."""


class Matcher:
    """Holds one run of a case against triggers."""

    def __init__(self, case: PlannedCase, evidence: Evidence, capability: str) -> None:
        self._case, self._evidence, self._capability = case, evidence, capability or "0"
        engine = case.engine
        self._named = {name.upper() for name in (engine.backend, *engine.setup.also_runs)}
        # A hybrid's case has the name of its recurrent backend, whichever layer is wrong.
        self._backends = self._named | set(
            evidence.choices.backends if engine.setup.recurrent else ()
        )

    def sightings(self, bug: KnownBug) -> Iterator[Sighting]:
        for trigger in filter(self._is_for_the_case, bug.triggers):
            if not (trigger.step or trigger.request):
                yield Sighting(bug, trigger, None)
            elif hits := list(self._hits(trigger)):
                yield Sighting(bug, trigger, hits)

    def must_fail(self, bug: KnownBug) -> bool:
        """Whether the bug always shows in this case."""
        if self._case.engine.forced:  # A trigger's `graphs` say nothing about such steps.
            return False
        sure = (t for t in bug.triggers if self._is_sure(t) and self._is_for_the_case(t))
        return any(not (t.step or t.request) or any(self._hits(t)) for t in sure)

    def explains(self, seen: Sighting, finding: Finding, findings: Sequence[Finding]) -> bool:
        """Whether `finding`, one of all the case's `findings`, is part of the bug's signature."""
        if not (_lists(seen.trigger, finding) and self._is_in_place(seen.hits, finding)):
            return False
        if finding.kind in CAUSES or not any(kind in CAUSES for kind in kinds_of(seen.trigger)):
            return True
        causes = (f for f in findings if f.kind in CAUSES and not f.hazard)
        listed = (self._position(cause) for cause in causes if _lists(seen.trigger, cause))
        return any(position <= self._position(finding) for position in listed)

    def _is_for_the_case(self, trigger: Trigger) -> bool:
        case, choices, padded = self._case, self._evidence.choices, self._evidence.padded
        return (
            (not trigger.backend or not self._backends.isdisjoint(trigger.backends))
            and (trigger.engine is None or names_engine(trigger.engine, case.engine.id))
            and (trigger.scenario is None or slug_meant_by(trigger.scenario) == case.scenario.slug)
            and (trigger.mode is None or trigger.mode == case.mode)
            and trigger.batch in (None, case.scenario.steps[-1].kind)
            and (padded is None or trigger.padded in (None, padded))
            and trigger.kernel in (None, *choices.kernels)
            and (not trigger.needs or fits(trigger.needs, engine_traits(case.engine, choices)))
            and (not trigger.capability or self._capability in SpecifierSet(trigger.capability))
        )

    def _is_sure(self, trigger: Trigger) -> bool:
        if not trigger.must_fail or (trigger.backend and self._named.isdisjoint(trigger.backends)):
            return False
        if trigger.must_fail is True:
            return True
        return any(names_engine(parts, self._case.id) for parts in trigger.must_fail)

    def _hits(self, trigger: Trigger) -> Iterator[_Hit]:
        for forward in self._forwards:
            requests = requests_meant(trigger.step or StepFilter(), trigger.request, forward)
            if requests is not None:
                # A request that finds another's prefix in the cache finds its wrong keys too.
                shares = self._case.scenario.shares
                requests |= {share.request for share in shares if share.source in requests}
                position = self._positions[step_of(forward.id)]
                yield _Hit(position, forward.id.role == "target", requests)

    def _is_in_place(self, hits: list[_Hit] | None, finding: Finding) -> bool:
        """Whether it is in a step that sets the bug off, and in requests that the bug spoils."""
        if hits is None:
            return True
        position = self._position(finding)
        of_drafter = bool(finding.at and finding.at.role != "target")
        earlier = [
            hit for hit in hits if hit.position <= position and (hit.of_target or of_drafter)
        ]
        spoiled = set[int]().union(*(hit.requests for hit in earlier))
        if finding.kind in DEATHS or finding.check in CARRIED_OVER:
            return bool(earlier) and spoiled.issuperset(finding.requests)
        return any(h.position == position for h in earlier) and spoiled.issuperset(finding.requests)

    def _position(self, finding: Finding) -> int:
        """A finding without a step comes from the engine's start, or from its end."""
        end = len(self._positions)
        if finding.at:
            return self._positions.get(step_of(finding.at), end)
        return end if finding.kind in DEATHS and self._evidence.facts else -1

    @functools.cached_property
    def _forwards(self) -> list[Forward]:
        return forwards_of(self._case, self._evidence)

    @functools.cached_property
    def _positions(self) -> dict[tuple[bool, int], int]:
        steps = dict.fromkeys(step_of(forward.id) for forward in self._forwards)
        return {step: position for position, step in enumerate(steps)}


def kinds_of(trigger: Trigger) -> set[str]:
    return {pattern.partition(":")[0] for pattern in trigger.findings}


def quotes_crash(trigger: Trigger, cause: str) -> bool:
    """A trigger for any crash quotes none."""
    patterns = (pattern.partition(":") for pattern in trigger.findings)
    quoted = (text.strip() for kind, _, text in patterns if kind == "crash" and text.strip(" *"))
    return any(glob_matches(text, " ".join(cause.split())) for text in quoted)


def detail_of(finding: Finding) -> str:
    """What tells it from another finding of its kind."""
    return " ".join((finding.message if finding.kind in DEATHS else finding.field).split())


def _lists(trigger: Trigger, finding: Finding) -> bool:
    patterns = (pattern.partition(":") for pattern in trigger.findings)
    details = (detail.strip() for kind, _, detail in patterns if kind == finding.kind)
    own = detail_of(finding)
    return any(glob_matches(d, own or (finding.message if d else "")) for d in details)
