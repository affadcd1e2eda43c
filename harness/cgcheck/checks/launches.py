"""Does the graph compute what an eager forward does on the same metadata, and if not, why?"""

from collections.abc import Iterator

from cgcheck.checks.describe import describe_difference, finding_at
from cgcheck.checks.outputs import eager_tolerance
from cgcheck.core.evidence import EngineFacts, LaunchChange, StepEvidence
from cgcheck.core.finding import Finding

EQUAL_BITS = "equal bits"
_MOST_LISTED = 4


def rerun_mismatches(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """The same launches give the same bits. Other launches may round differently."""
    if not (rerun := step.inspection and step.inspection.eager_rerun):
        return
    what = describe_difference(rerun)
    if rerun.worst.error > eager_tolerance(facts):
        field, rule = "", f"Allowed: {eager_tolerance(facts):.3g}"
    elif rerun.stale:
        field = EQUAL_BITS
        rule = "The graph has the same launches, so it must be reading other memory"
    elif rerun.frozen:
        field, rule = EQUAL_BITS, "The graph computes with a number that it froze at capture"
    else:
        return
    message = f"in an eager forward on the same metadata, {what}. {rule}."
    requests = (rerun.worst.request,) if rerun.worst.error else ()
    yield finding_at(step, "output-mismatch", message, field=field, requests=requests, check="bits")


def frozen_launches(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """Healthy backends freeze values too, so this only explains rows that are wrong."""
    rerun = step.inspection and step.inspection.eager_rerun
    if not rerun:
        return
    wrong = rerun.worst.error > eager_tolerance(facts)
    changes = list(map(describe_change, rerun.launch_changes if wrong else rerun.frozen))
    if wrong and rerun.capture_error:
        changes.append(f"it takes a path that cannot be captured ({rerun.capture_error})")
    if changes:
        message = f"captured afresh, the step differs: {_listed(changes)}."
        scalars = [
            f"{s.name} of {s.layer} from {s.captured} to {s.live}" for s in rerun.scalar_changes
        ]
        if scalars:
            message += f" Metadata that changed since the capture: {_listed(scalars)}."
        yield finding_at(step, "frozen-launch", message)


def unrepeatable(step: StepEvidence) -> Iterator[Finding]:
    if step.inspection and not step.inspection.repeatable:
        message = (
            "the same step gives other bits from run to run. In the rows that vary, a leak or a "
            "stale value may show only beyond the tolerance."
        )
        yield finding_at(step, "unrepeatable", message, hazard=True)


def describe_change(change: LaunchChange) -> str:
    kernel, was, now = change.kernel, change.captured, change.fresh
    return {
        "value": f"{change.name} of {kernel} is {was} in the graph and {now} now",
        "float": f"{change.name} of {kernel} is {was} in the graph and {now} now",
        "wait": "a wait for the GPU is missing from the graph",
        "hidden scalar": f"a scalar of {kernel} has another value in the graph",
        "missing": f"{kernel} is missing from the graph",
        "extra": f"{kernel} is only in the graph",
        "count": f"the graph has {was} launches, and the step {now} others",
    }[change.kind]


def _listed(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return "; ".join(items[:_MOST_LISTED]) + (f"; and {rest} more" if rest > 0 else "")
