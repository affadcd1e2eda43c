"""Does a real row depend on padding, scratch or unused cache?"""

from collections.abc import Iterator

from harness.checks.describe import describe_row, finding_at
from harness.checks.outputs import tolerance
from harness.core.evidence import EngineFacts, StepEvidence
from harness.core.finding import Finding


def padding_leaks(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """No bit may change, unless the kernels give other bits even without poison."""
    if not (seen := step.inspection):
        return
    for leak in seen.leaks:
        if leak.repeatable or leak.worst.error > tolerance(facts):
            where = " and ".join(leak.poisons)
            message = f"with other values in {where}, {describe_row(leak.worst)}."
            yield finding_at(step, "padding-leak", message, field=where)
    if seen.nonfinite_padding_rows:
        message = (
            f"padding rows that hold NaN or infinity: {seen.nonfinite_padding_rows}. An operation "
            "across rows, such as per-tensor quantisation, would spread that to real ones."
        )
        field = "the output's padding rows"
        yield finding_at(step, "padding-leak", message, hazard=True, field=field)
