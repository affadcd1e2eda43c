"""Which cases and findings a known failure excuses."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from harness.core.evidence import Evidence, StepEvidence
from harness.core.finding import Finding
from harness.core.known import KnownFailure, Trigger
from harness.planning.cases import PlannedCase
from harness.planning.selection import names_engine
from harness.scenarios.scenario import slug_of


def matches(entry: KnownFailure, case: PlannedCase, padded: bool | None = None) -> bool:
    """Whether a step is padded is known only once it has run."""
    backends = case.engine.backend, *case.engine.setup.also_runs
    return (
        entry.backend.strip().lower() in map(str.lower, backends)
        and entry.mode in (None, case.engine.mode)
        and entry.batch in (None, case.scenario.steps[-1].kind)
        and (padded is None or entry.padded in (None, padded))
        and (entry.engine is None or names_engine(entry.engine, case.engine.id))
        and (entry.scenario is None or slug_of(entry.scenario) == case.scenario.slug)
        and (entry.decodes_within is None or _shortest_decode(case) <= entry.decodes_within)
    )


def explains(entry: KnownFailure, finding: Finding, case: PlannedCase, evidence: Evidence) -> bool:
    """For a scenario that was generated, and so has no name that an entry could know."""
    if entry.trigger:
        if finding.at not in [step.id for step in affected(entry.trigger, evidence.steps)]:
            return False
        entry = replace(entry, scenario=None)
    return finding.kind in entry.kinds and matches(entry, case, evidence.padded)


def affected(trigger: Trigger, launched: Sequence[StepEvidence]) -> Sequence[StepEvidence]:
    """The first step that has all of it, and the later ones, which read what it has cached."""
    accepted: dict[int, bool] = {}
    for index, seen in enumerate(launched):
        if seen.id.role != "target":
            continue
        queries = seen.step.queries
        chunks = (query.count for query in queries if not query.decode)
        ends = (accepted.get(q.request) for q in queries if q.decode and not q.drafts)
        if (not trigger.drafts_end or any(ends)) and (
            not trigger.chunk
            or any(trigger.chunk[0] <= size <= trigger.chunk[1] for size in chunks)
        ):
            return launched[index:]
        accepted |= {query.request: query.drafts > query.rejected for query in queries}
    return ()


def _shortest_decode(case: PlannedCase) -> float:
    uniform = (step for step in case.scenario.steps if step.uniform)
    return min((max(query.end for query in step.queries) for step in uniform), default=math.inf)


def unused(
    entries: Iterable[KnownFailure],
    cases: Sequence[PlannedCase],
    version: str,
    absent: Iterable[str],
) -> tuple[str, ...]:
    """Entries that match none of `cases`. Nothing can be said about `absent` backends."""
    elsewhere = {name.lower() for name in absent}
    flags = []
    for number, entry in enumerate(entries, 1):
        name = f"entry {number} ({entry.backend.strip()}, {entry.link.strip()})"
        if not entry.holds_for(version):
            flags.append(f"{name} is for vLLM {entry.vllm.strip()}, and this is {version}")
        elif entry.backend.strip().lower() not in elsewhere and not any(
            matches(entry, case) for case in cases if not case.unsupported
        ):
            flags.append(f"{name} matches no case")
    return tuple(flags)
