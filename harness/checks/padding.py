"""Does a real row depend on padding, scratch or unused cache?"""

from collections.abc import Iterator

from harness.checks.outputs import tolerance
from harness.checks.witness import describe, describe_row
from harness.evidence import EngineFacts, StepEvidence
from harness.finding import Finding


def padding_leaks(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """No bit may change, unless the kernels give other bits even without poison."""
    if not (seen := step.inspection):
        return
    for leak in seen.leaks:
        if leak.repeatable or leak.worst.error > tolerance(facts):
            where = " and ".join(leak.poisons)
            message = f"with other values in {where}, {describe_row(leak.worst)}."
            yield Finding("padding-leak", message, describe(step), field=where)
    if seen.spoilt_padding_rows:
        yield Finding(
            "padding-leak",
            f"padding rows that hold NaN or infinity: {seen.spoilt_padding_rows}. An operation "
            "across rows, such as per-tensor quantisation, would spread that to real ones.",
            describe(step),
            hazard=True,
            field="the output's padding rows",
        )
