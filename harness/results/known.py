"""Which cases and findings a known failure excuses."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from harness.core.evidence import Evidence, StepEvidence
from harness.core.finding import Finding, consequences
from harness.core.known import KnownFailure, Range, StepFilter
from harness.core.limits import Limits
from harness.core.step import Step, StepId
from harness.core.survey import Survey
from harness.planning.cases import PlannedCase
from harness.planning.selection import names_engine
from harness.scenarios.placement import placement
from harness.scenarios.scenario import slug_meant_by
from harness.scenarios.schedule import ScheduledStep, schedule


def matches(entry: KnownFailure, case: PlannedCase, evidence: Evidence | None = None) -> bool:
    """Whether the last step is padded is known only once it has run."""
    backends = case.engine.backend, *case.engine.setup.also_runs
    padded, longest = evidence and evidence.padded, entry.decodes_within
    decodes, limits = StepFilter(uniform=True, length=(1, longest or 1)), case.engine.setup.limits
    return (
        entry.backend.strip().lower() in map(str.lower, backends)
        and (case.kernels is None or entry.kernel in (None, *case.kernels))
        and entry.mode in (None, case.mode)
        and entry.batch in (None, case.scenario.steps[-1].kind)
        and (padded is None or entry.padded in (None, padded))
        and (entry.engine is None or names_engine(entry.engine, case.engine.id))
        and (entry.scenario is None or slug_meant_by(entry.scenario) == case.scenario.slug)
        and (longest is None or any(_passes(decodes, s, {}, limits) for s in case.scenario.steps))
        and (entry.step is None or bool(_excused_steps(entry, case, evidence)))
    )


def must_fail(entry: KnownFailure, case: PlannedCase, evidence: Evidence | None = None) -> bool:
    """Of an entry that matches the case."""
    return entry.step is None or bool(affected(entry.step, case, evidence))


def excuses(entry: KnownFailure, finding: Finding, case: PlannedCase, evidence: Evidence) -> bool:
    """Of an entry that matches the case. A drafter's passes belong to their step."""
    at = finding.at and StepId(finding.at.number, finding.at.count, finding.at.context)
    in_time = not entry.step or at in _excused_steps(entry, case, evidence)
    return finding.kind in entry.kinds and in_time


def unexcused(
    entries: Sequence[KnownFailure], faults: Sequence[Finding], case: PlannedCase, seen: Evidence
) -> list[Finding]:
    """An entry for a cause that the case has also covers what follows from there on."""
    causes = [fault for fault in faults if any(excuses(e, fault, case, seen) for e in entries)]
    return [f for f in faults if not any(f is c or follows(f, c) for c in causes)]


def follows(fault: Finding, cause: Finding) -> bool:
    """A hazard has changed no row, so it is the cause of nothing."""
    possible = fault.kind in consequences(cause.kind) and not cause.hazard
    return possible and _time(cause) <= _time(fault)


def _time(finding: Finding) -> tuple[int, int]:
    """One without a step comes from the engine's start, or from its end."""
    if not (at := finding.at):
        return (2, 0) if finding.kind in ("crash", "hang") else (-1, 0)
    return int(not at.context), at.number


def for_exploring(entry: KnownFailure) -> KnownFailure:
    """A generated scenario has no name that an entry could know."""
    steps = entry.trigger or entry.step
    return replace(entry, scenario=None, step=steps) if steps else entry


def affected(steps: StepFilter, case: PlannedCase, evidence: Evidence | None) -> list[StepId]:
    """The first step of that kind, and the later ones, which read what it has cached."""
    setup = case.engine.setup
    homes, ranks = placement(case.scenario, setup.ranks.data), setup.ranks.data
    laid_out = schedule(case.scenario, setup.limits)
    launched: Sequence[StepEvidence | ScheduledStep] = laid_out
    if ranks > 1:
        launched = [part for each in laid_out for part in each.split(homes, ranks)]
    if evidence and evidence.steps and setup.vllm_scheduler:
        launched = evidence.steps
    accepted: dict[int, bool] = {}
    for index, each in enumerate(launched):
        if _passes(steps, each.step, accepted, setup.limits):
            return [replace(later.id, rank=None) for later in launched[index:]]
        accepted |= {query.request: query.drafts > query.rejected for query in each.step.queries}
    return []


def _excused_steps(
    entry: KnownFailure, case: PlannedCase, evidence: Evidence | None
) -> set[StepId]:
    kinds = filter(None, (entry.step, entry.faint))
    return {step for steps in kinds for step in affected(steps, case, evidence)}


def _passes(steps: StepFilter, step: Step, accepted: Mapping[int, bool], limits: Limits) -> bool:
    queries = step.queries
    ends = (accepted.get(q.request) for q in queries if q.decode and not q.drafts)
    chunks = (_within(q.count, steps.chunk) for q in queries if not q.decode)
    singles = (_within(q.end, steps.one_token) for q in queries if q.count == 1)
    padded = (_within(q.kept, steps.padded_prompt) for q in queries if q.placeholders)
    rooms = (_within(limits.max_model_len - q.kept, steps.room) for q in queries)
    return (
        bool(queries or steps.requests)
        and _within(len(queries), steps.requests)
        and all(_within(q.count, steps.query) and _within(q.end, steps.length) for q in queries)
        and (not steps.chunk or any(chunks))
        and (not steps.one_token or any(singles))
        and (not steps.padded_prompt or any(padded))
        and (not steps.room or any(rooms))
        and (not steps.uniform or bool(step.uniform))
        and (not steps.drafts_end or any(ends))
        and (not steps.uneven_decodes or len({q.count for q in queries if q.decode}) > 1)
        and (not steps.chunk_behind_prompt or _has_chunk_behind_prompt(step))
    )


def _has_chunk_behind_prompt(step: Step) -> bool:
    chunks = [query for query in step.queries if query.count > 1]
    longest = max((query.end for query in chunks if not query.start), default=0)
    return any(query.start for query in chunks) and all(query.end <= longest for query in chunks)


def _within(value: int, bounds: Range | None) -> bool:
    return not bounds or bounds[0] <= value <= bounds[1]


def unused(
    entries: Iterable[KnownFailure],
    cases: Sequence[PlannedCase],
    survey: Survey,
    absent: Iterable[str],
    other_engines: Iterable[str] = (),
    other_scenarios: Collection[str] = (),
) -> tuple[str, ...]:
    """Entries that match none of `cases`, and are for nothing that the run lacks."""
    elsewhere, others = {name.lower() for name in absent}, list(other_engines)
    flags, version = [], survey.environment.vllm
    for number, entry in enumerate(entries, 1):
        name = f"entry {number} ({entry.backend.strip()}, {(entry.link or entry.reason).strip()})"
        if not entry.holds_for(version):
            flags.append(f"{name} is for vLLM {entry.vllm.strip()}, and this is {version}")
        elif entry.is_about(survey) and not (
            entry.backend.strip().lower() in elsewhere
            or slug_meant_by(entry.scenario or "") in other_scenarios
            or any(
                names_engine(f"{entry.backend}/{entry.engine}", e) for e in others if entry.engine
            )
            # Its cases may take another kernel here, while some other setup has that one.
            or any(matches(replace(entry, kernel=None), c) for c in cases if not c.unsupported)
        ):
            flags.append(f"{name} matches no case")
    return tuple(flags)
