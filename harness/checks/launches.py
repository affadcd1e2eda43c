"""Does the graph compute what an eager forward does on the same metadata, and if not, why?"""

from collections.abc import Iterator

from harness.checks.outputs import tolerance
from harness.checks.witness import describe, describe_place, describe_row
from harness.evidence import EngineFacts, StepEvidence
from harness.finding import Finding

EQUAL_BITS = "equal bits"
_MOST_LISTED = 4


def twin_mismatches(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """The same launches give the same bits. Other launches may round differently."""
    if not (twin := step.inspection and step.inspection.twin):
        return
    what = describe_row(twin.worst)
    if twin.worst.error > tolerance(facts):
        field, rule = "", f"Allowed: {tolerance(facts):.3g}"
    elif twin.stale:
        field = EQUAL_BITS
        rule = "The graph has the same launches, so it must be reading other memory"
        if twin.cache_place and not twin.worst.error:
            what = f"{describe_place(twin.cache_place)} changes by {twin.cache_error:.3g}"
    else:
        return
    message = f"in an eager forward on the same metadata, {what}. {rule}."
    yield Finding("output-mismatch", message, describe(step), field=field)


def frozen_launches(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """Healthy backends freeze values too, so this only explains rows that are wrong."""
    twin = step.inspection and step.inspection.twin
    if twin and twin.launch_changes and twin.worst.error > tolerance(facts):
        message = f"captured afresh, the step differs: {_listed(twin.launch_changes)}."
        if twin.scalar_changes:
            message += f" Metadata that changed since the capture: {_listed(twin.scalar_changes)}."
        yield Finding("frozen-launch", message, describe(step))


def _listed(items: tuple[str, ...]) -> str:
    rest = len(items) - _MOST_LISTED
    return "; ".join(items[:_MOST_LISTED]) + (f"; and {rest} more" if rest > 0 else "")
