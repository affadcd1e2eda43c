"""Are the real rows right?"""

from collections.abc import Iterator

from cgcheck.checks.describe import finding_at
from cgcheck.core.evidence import NOT_FINITE, EngineFacts, RowError, StepEvidence
from cgcheck.core.finding import Check, Finding, Kind

MARGIN, EAGER_MARGIN = 3, 2
"""How many times its comparison's rounding noise a row may be off. See docs/checks.md."""
_TRUTHS: dict[Check, tuple[Kind, str]] = {
    "eager": ("output-mismatch", "eager execution"),
    "reference": ("reference-mismatch", "Transformers"),
    "solo": ("reference-mismatch", "its request alone in one prefill"),
}


def tolerance(facts: EngineFacts) -> float:
    return MARGIN * facts.noise


def solo_tolerance(facts: EngineFacts) -> float:
    return MARGIN * facts.solo_noise


def eager_tolerance(facts: EngineFacts) -> float:
    """Between two runs of one engine, which share the error of a quantized cache."""
    return EAGER_MARGIN * facts.eager_noise


def main_tolerance(facts: EngineFacts) -> float:
    """Against Transformers, or else against the solo truth."""
    return tolerance(facts) or solo_tolerance(facts)


def comparisons(
    facts: EngineFacts, step: StepEvidence
) -> dict[Check, tuple[tuple[RowError, ...], float]]:
    """For each truth, the rows that it judges and how far they may be off."""
    return {
        "eager": (step.against_eager, eager_tolerance(facts)),
        "reference": (step.exact(step.against_reference), tolerance(facts)),
        "solo": (step.exact(step.against_solo), solo_tolerance(facts)),
    }


def output_mismatches(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """A graph computes what the same engine computes eagerly and unpadded."""
    return _mismatches("eager", *comparisons(facts, step)["eager"], step)


def reference_mismatches(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """Every mode computes what Transformers does in float32, and what a request gives alone."""
    compared = comparisons(facts, step)
    yield from _mismatches("reference", *compared["reference"], step)
    yield from _mismatches("solo", *compared["solo"], step)


def _mismatches(
    check: Check, rows: tuple[RowError, ...], allowed: float, step: StepEvidence
) -> Iterator[Finding]:
    kind, truth = _TRUTHS[check]
    wrong = [row for row in rows if not row.error <= allowed]
    if not wrong:
        return
    worst = max(wrong, key=lambda row: row.error)
    if worst.error < NOT_FINITE:
        what = f"is off by {worst.error:.3g} from {truth} (allowed {allowed:.3g})"
    else:
        what = f"is NaN or infinite here or in {truth}"
    row = f"request {worst.request}, token {worst.token}"
    message = f"{row} {what}. Wrong requests: {len(wrong)} of {len(rows)}."
    if layer := step.explanation.first_wrong_layer if step.explanation else "":
        message += f" First wrong layer: {layer}."
    requests = tuple(sorted(row.request for row in wrong))
    yield finding_at(step, kind, message, layer=layer, requests=requests, check=check)
