"""Gives a case its verdict, from its findings and the known failures."""

from collections.abc import Iterable

from harness.checks import judge
from harness.checks.completeness import completeness
from harness.checks.outputs import eager_tolerance, solo_tolerance, tolerance
from harness.core.evidence import Evidence, StepEvidence
from harness.core.finding import Finding
from harness.core.known import KnownFailure
from harness.planning.cases import PlannedCase
from harness.planning.promised_mode import why_unsupported
from harness.results.known import matches, must_fail, unexcused
from harness.results.run import Case, EngineRecord, StepErrors, Verdict

_PICTURED_STEPS = 64


def decide(
    planned: PlannedCase,
    evidence: Evidence,
    known: Iterable[KnownFailure] = (),
    strict: bool = False,
    repeat: tuple[str, ...] = (),
) -> Case:
    findings = tuple(judge(planned.engine, evidence))
    faults = [finding for finding in findings if strict or not finding.hazard]
    entries = [entry for entry in known if matches(entry, planned, evidence)]
    checks = completeness(planned.engine, evidence)
    verdict, reason = _verdict(planned, evidence, faults, entries, checks.gap)
    pictures = [_step_errors(step) for step in evidence.steps]
    return Case(
        planned.id,
        planned.engine.backend,
        planned.mode,
        planned.scenario.steps[-1].kind,
        evidence.padded,
        verdict,
        findings,
        reason,
        max((error for step in pictures for error in step.errors), default=None),
        repeat if findings or verdict in ("fail", "error") else (),
        tuple(pictures[-_PICTURED_STEPS:]) if verdict == "fail" else (),
        checks.ran,
        dump=next((step.explanation.dump for step in evidence.steps if step.explanation), ""),
    )


def _verdict(
    planned: PlannedCase,
    evidence: Evidence,
    faults: list[Finding],
    entries: list[KnownFailure],
    gap: str,
) -> tuple[Verdict, str]:
    if planned.unsupported:
        return "unsupported", planned.unsupported
    if evidence.failure and evidence.failure.kind == "refusal":
        return (
            "unsupported",
            f"the backend or the model refuses this setup: {evidence.failure.cause}",
        )
    reasons = "; ".join(entry.text for entry in entries)
    new = unexcused(entries, faults, planned, evidence)
    if others := sorted({fault.kind for fault in new if not fault.only_explains}):
        beyond = f"{', '.join(others)} is not part of the known failure: {reasons}"
        return "fail", beyond if entries else ""
    if (failure := evidence.failure) and failure.kind == "error":
        return "error", f"{failure.during}: {failure.cause}"
    # A known failure may itself be what keeps a check from running.
    if faults and (failure or not gap or any(fault.kind == "wrong-mode" for fault in faults)):
        return "known", reasons
    if gap:
        return "error", gap
    facts, last = evidence.facts, evidence.last_step
    assert facts and last
    # The started engine has the last word on what its builders claim.
    batches = last.batches or [last.step]
    if reason := why_unsupported(planned.engine, facts.graph_support, batches, facts.rules):
        return "unsupported", reason
    if planned.mode == "piecewise" and not facts.has_pieces:
        return "unsupported", "the model does not support torch.compile, which is to cut its pieces"
    if any(must_fail(entry, planned, evidence) for entry in entries):
        return "fail", f"unexpected pass; remove or narrow the known failure: {reasons}"
    return "pass", ""


def _step_errors(step: StepEvidence) -> StepErrors:
    worst: dict[int, float] = {}
    for row in (*step.against_eager, *step.exact(step.against_solo + step.against_reference)):
        worst[row.request] = max(worst.get(row.request, 0), _rounded(row.error))
    return StepErrors(step.id.label, tuple(worst), tuple(worst.values()))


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
                (stable if field.stayed else moving).add(f"{field.name} of {field.layer}")
    return EngineRecord(
        engine,
        facts.graph_support,
        facts.resolved_graphs,
        _rounded(facts.noise or facts.solo_noise),
        _rounded(tolerance(facts) or solo_tolerance(facts)),
        tuple(sorted(stable - moving)),
        tuple(sorted(moving)),
        _rounded(eager_tolerance(facts)),
        _rounded(solo_tolerance(facts)) or None,
        facts.no_reference,
        facts.ranks,
        facts.gpus or None,
    )
