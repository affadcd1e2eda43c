"""Finds the entries of a user's file that no case of the matrix can match."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.matcher import Matcher
from cgcheck.core.evidence import Evidence
from cgcheck.core.known import KnownBug, Trigger
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.planning.selection import names_engine
from cgcheck.scenarios.scenario import slug_meant_by


class Elsewhere(NamedTuple):
    """What this run lacks, and one on another machine or with another profile has."""

    backends: Collection[str]
    engines: Collection[str]
    scenarios: Collection[str]


def unused(
    bugs: Iterable[KnownBug], cases: Sequence[PlannedCase], vllm: InstalledVllm, other: Elsewhere
) -> tuple[str, ...]:
    gpu = vllm.environment.capability
    matchers = [Matcher(case, Evidence(), gpu) for case in cases if not case.unsupported]

    def flags() -> Iterator[str]:
        for bug in bugs:
            name = f"{bug.name} ({bug.link or bug.reason})"
            planned = replace(bug, triggers=tuple(map(_as_planned, bug.triggers)))
            if why_not := vllm.why_not(bug):
                yield f"{name} {why_not}"
            elif not (
                any(_is_for(trigger, other, gpu) for trigger in bug.triggers)
                or any(any(matcher.sightings(planned)) for matcher in matchers)
            ):
                yield f"{name} matches no case"

    return tuple(flags())


def _as_planned(trigger: Trigger) -> Trigger:
    """Less what only a started engine can say."""
    return replace(trigger, kernel=None, needs=None)


def _is_for(trigger: Trigger, other: Elsewhere, gpu: str) -> bool:
    backends = [f"{backend}/" for backend in trigger.backends] or [""]
    names = [backend + trigger.engine for backend in backends] if trigger.engine else []
    return (
        (gpu or "0") not in SpecifierSet(trigger.capability)
        or any(backend.upper() in trigger.backends for backend in other.backends)
        or slug_meant_by(trigger.scenario or "") in other.scenarios
        or any(names_engine(name, engine) for name in names for engine in other.engines)
    )
