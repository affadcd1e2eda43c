"""Gives a case its verdict, from its findings and the known bugs."""

from typing import NamedTuple

from cgcheck.bugs.excuses import Excuse, KnownBugs
from cgcheck.bugs.proofs import RunPatched
from cgcheck.checks import judge
from cgcheck.checks.completeness import Completeness, completeness
from cgcheck.checks.outputs import comparisons, main_tolerance
from cgcheck.core.evidence import Evidence, StepEvidence
from cgcheck.core.finding import Finding
from cgcheck.core.known import BugMet
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.planning.promised_mode import why_unsupported
from cgcheck.results.engine_records import rounded
from cgcheck.results.run import Case, StepErrors, Verdict

_PICTURED_STEPS = 64


class _Ruling(NamedTuple):
    verdict: Verdict
    reason: str = ""
    bugs: tuple[BugMet, ...] = ()


def decide(
    planned: PlannedCase,
    evidence: Evidence,
    known: KnownBugs | None = None,
    strict: bool = False,
    repeat: tuple[str, ...] = (),
    run_patched: RunPatched | None = None,
) -> Case:
    """The findings are always those of `evidence`. A patch only tells `known` from `fail`."""
    evidence = known.with_known_crash(planned, evidence) if known else evidence
    findings = tuple(judge(planned.engine, evidence))
    checks = completeness(planned.engine, evidence)
    if (refusal := _refusal(evidence)) or planned.unsupported:
        why_not = planned.unsupported or f"the backend or the model refuses this setup: {refusal}"
        ruling, checks = _Ruling("unsupported", why_not), Completeness((), {}, "")
    elif not any(finding.is_a_fault(strict) for finding in findings):
        ruling = _without_faults(planned, evidence, known, checks.gap)
    elif known:
        excuse = known.excuse(planned, evidence, strict, run_patched)
        ruling = _with_faults(planned, evidence, findings, excuse)
    else:
        ruling = _Ruling("fail")
    pictures = [_step_errors(step) for step in evidence.steps]
    return Case(
        planned.id,
        planned.engine.backend,
        planned.mode,
        planned.scenario.steps[-1].kind,
        evidence.padded,
        ruling.verdict,
        findings,
        ruling.reason,
        max((error for step in pictures for error in step.errors), default=None),
        repeat if findings or ruling.verdict in ("fail", "error") else (),
        tuple(pictures[-_PICTURED_STEPS:]) if ruling.verdict == "fail" else (),
        checks.ran,
        dump=next((step.explanation.dump for step in evidence.steps if step.explanation), ""),
        waived=checks.waived,
        bugs=ruling.bugs,
        refusal=refusal,
        tolerance=_own_tolerance(evidence),
    )


def _refusal(evidence: Evidence) -> str:
    failure = evidence.failure
    return failure.cause if failure and failure.kind == "refusal" else ""


def _error(evidence: Evidence) -> str:
    failure = evidence.failure
    return f"{failure.during}: {failure.cause}" if failure and failure.kind == "error" else ""


def _without_faults(
    planned: PlannedCase, evidence: Evidence, known: KnownBugs | None, gap: str
) -> _Ruling:
    if cause := _error(evidence) or gap:
        return _Ruling("error", cause)
    facts, last = evidence.facts, evidence.last_step
    assert facts and last
    # The started engine has the last word on what its builders claim.
    batches = last.batches or [last.step]
    if reason := why_unsupported(planned.engine, facts.graph_support, batches, facts.rules):
        return _Ruling("unsupported", reason)
    if planned.mode == "piecewise" and not facts.has_pieces:
        reason = "the model does not support torch.compile, which is to cut its pieces"
        return _Ruling("unsupported", reason)
    missed = known.missed_by(planned, evidence) if known else ()
    if unexpected := "; ".join(bug.text for bug in missed if bug.outcome == "unexpected pass"):
        reason = f"unexpected pass; remove or narrow the known failure: {unexpected}"
        return _Ruling("fail", reason, missed)
    return _Ruling("pass", "; ".join(f"{bug.name} seems fixed" for bug in missed), missed)


def _with_faults(
    planned: PlannedCase, evidence: Evidence, findings: tuple[Finding, ...], excuse: Excuse
) -> _Ruling:
    if excuse.left:
        return _Ruling(
            "fail", "; ".join(filter(None, [_beyond(excuse), *excuse.notes])), excuse.bugs
        )
    if cause := _error(evidence):
        return _Ruling("error", cause)
    # A known bug may itself be what keeps a check from running.
    hindered = excuse.evidence.failure or any(f.kind == "wrong-mode" for f in findings)
    if not hindered and (gap := completeness(planned.engine, excuse.evidence).gap):
        return _Ruling("error", gap)
    return _Ruling("known", "; ".join(bug.text for bug in excuse.bugs), excuse.bugs)


def _beyond(excuse: Excuse) -> str:
    """Says how the case goes beyond the known bugs that it sets off, if it sets any off."""
    near = "; ".join(bug.text for bug in excuse.bugs if bug.outcome != "other version")
    if excuse.patched:
        first, *others = excuse.left
        also = ", ".join(dict.fromkeys(each.kind for each in others if each.kind != first.kind))
        return (
            f"there is a second bug, as the case still fails with the known one's patch "
            f"({first.step}: {first.kind}: {first.message}){also and f', and has {also}'}. "
            f"The known one is {near}"
        )
    kinds = ", ".join(dict.fromkeys(fault.kind for fault in excuse.left))
    return f"{kinds} is not part of the known failure: {near}" if near else ""


def _step_errors(step: StepEvidence) -> StepErrors:
    worst: dict[int, float] = {}
    for row in (*step.against_eager, *step.exact(step.against_solo + step.against_reference)):
        worst[row.request] = max(worst.get(row.request, 0), rounded(row.error))
    return StepErrors(step.id.label, tuple(worst), tuple(worst.values()))


def _own_tolerance(evidence: Evidence) -> float | None:
    """That of the comparison with the largest error."""
    if not (facts := evidence.facts):
        return None
    worst = (
        (max(row.error for row in rows), allowed)
        for step in evidence.steps
        for rows, allowed in comparisons(facts.in_step(step), step).values()
        if rows
    )
    _, allowed = max(worst, default=(0, 0))
    return None if allowed in (0, main_tolerance(facts)) else rounded(allowed)
