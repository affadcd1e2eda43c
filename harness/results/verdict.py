"""Gives a case its verdict, from its findings and the known failures."""

import re
from collections.abc import Iterable

from harness.checks import judge
from harness.checks.outputs import tolerance
from harness.evidence import Evidence, StepEvidence
from harness.finding import Finding
from harness.matrix import PlannedCase
from harness.promise import unclaimed
from harness.results.known import Known
from harness.results.run import Case, EngineRecord, StepErrors, Verdict

_PICTURED_STEPS = 64


def decide(
    planned: PlannedCase,
    evidence: Evidence,
    known: Iterable[Known] = (),
    strict: bool = False,
    repeat: tuple[str, ...] = (),
) -> Case:
    findings = tuple(judge(planned.engine, evidence))
    last = _last_step(evidence)
    padded = last.padded if last else None
    faults = [finding for finding in findings if strict or not finding.hazard]
    entries = [entry for entry in known if entry.matches(planned, padded)]
    verdict, reason = _verdict(planned, evidence, faults, entries)
    pictures = [_step_errors(step) for step in evidence.steps]
    return Case(
        planned.id,
        planned.engine.backend,
        planned.engine.mode,
        planned.scenario.steps[-1].kind,
        padded,
        verdict,
        findings,
        reason,
        max((error for step in pictures for error in step.errors), default=None),
        repeat if findings or verdict in ("fail", "error") else (),
        tuple(pictures[-_PICTURED_STEPS:]) if verdict == "fail" else (),
    )


def _verdict(
    planned: PlannedCase, evidence: Evidence, faults: list[Finding], entries: list[Known]
) -> tuple[Verdict, str]:
    if planned.unsupported:
        return "unsupported", planned.unsupported
    if evidence.mishap and evidence.mishap.kind == "refusal":
        return "unsupported", f"the backend refuses this setup: {evidence.mishap.cause}"
    excuses = "; ".join(entry.text for entry in entries)
    expected = {kind for entry in entries for kind in entry.kinds}
    if others := sorted({fault.kind for fault in faults if not fault.only_explains} - expected):
        beyond = f"{', '.join(others)} is not part of the known failure: {excuses}"
        return "fail", beyond if entries else ""
    if (mishap := evidence.mishap) and mishap.kind == "error":
        return "error", f"{mishap.during}: {mishap.cause}"
    if faults:
        return "known", excuses
    last = _last_step(evidence)
    if not ((facts := evidence.facts) and last and last.against_reference):
        return "error", "the last step was never compared"
    # The started engine has the last word on what its builders claim.
    if reason := unclaimed(planned.engine, facts.claim, last.step, facts.rules):
        return "unsupported", reason
    if entries:
        return "fail", f"unexpected pass; remove or narrow the known failure: {excuses}"
    return "pass", ""


def _last_step(evidence: Evidence) -> StepEvidence | None:
    return next((s for s in evidence.steps if re.fullmatch(r"step (\d+) of \1", s.label)), None)


def _step_errors(step: StepEvidence) -> StepErrors:
    worst: dict[int, float] = {}
    for row in (*step.against_eager, *step.against_reference):
        worst[row.request] = max(worst.get(row.request, 0), _rounded(row.error))
    return StepErrors(step.label, tuple(worst), tuple(worst.values()))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def engine_record(engine: str, evidence: Evidence) -> EngineRecord | None:
    """What one case has shown of its engine."""
    if not (facts := evidence.facts):
        return None
    stable: set[str] = set()
    moving: set[str] = set()
    for step in evidence.steps:
        for field in step.fields:
            if field.captured and field.live:
                stayed = field.captured.address == field.live.address
                (stable if stayed else moving).add(f"{field.name} of {field.layer}")
    noise, allowed = _rounded(facts.noise), _rounded(tolerance(facts))
    names = tuple(sorted(stable - moving)), tuple(sorted(moving))
    return EngineRecord(engine, facts.claim, facts.resolved_graphs, noise, allowed, *names)
