"""Does a real row, or what it leaves in the cache, depend on padding, scratch or unused cache?"""

from collections.abc import Iterator

from cgcheck.checks.describe import describe_difference, finding_at
from cgcheck.checks.outputs import eager_tolerance
from cgcheck.core.evidence import RUNNER, EngineFacts, StepEvidence
from cgcheck.core.finding import Finding


def padding_leaks(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """No bit may change, except in rows that the kernels change from run to run anyway."""
    if not (seen := step.inspection):
        return
    for leak in seen.leaks:
        if leak.repeatable or max(leak.worst.error, leak.cache_error) > eager_tolerance(facts):
            where, what = " and ".join(leak.poisons), describe_difference(leak)
            message = f"with other values in {where}, {what}."
            requests = leak.requests or ((leak.worst.request,) if leak.worst.error else ())
            yield finding_at(step, "padding-leak", message, field=where, requests=requests)
    inputs = {field.name: field for field in step.fields if field.layer == RUNNER}
    for name in seen.stale_lengths:
        if (buffer := inputs.get(name)) and buffer.stayed:
            message = f"a padding request has kept an earlier step's length in {name}, and not 0."
            if buffer.read_by:
                message += f" Kernel {buffer.read_by[0]} takes it for a request with a context."
            yield finding_at(step, "padding-leak", message, hazard=not buffer.read_by, field=name)
    if seen.nonfinite_padding_rows:
        message = (
            f"padding rows that hold NaN or infinity: {seen.nonfinite_padding_rows}. An operation "
            "across rows, such as per-tensor quantisation, would spread that to real ones."
        )
        field = "the output's padding rows"
        yield finding_at(step, "padding-leak", message, hazard=True, field=field)
