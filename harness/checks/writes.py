"""Did the step write its own slots of the cache, rightly, and nothing else?"""

from collections.abc import Iterator

from harness.checks.outputs import tolerance
from harness.checks.witness import describe, describe_place
from harness.evidence import EngineFacts, StepEvidence
from harness.finding import Finding


def stray_writes(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    if not (seen := step.inspection):
        return

    def finding(field: str, message: str, hazard: bool = False) -> Finding:
        return Finding("stray-write", message, describe(step), hazard=hazard, field=field)

    if stray := seen.stray:
        yield finding(
            "other slots",
            f"the step changed {describe_place(stray.first)}, and may not. "
            f"Blocks with such a change: {stray.blocks}.",
        )
    if seen.unwritten:
        yield finding("own slots", f"the step did not write {describe_place(seen.unwritten)}.")
    twin, allowed = seen.twin, tolerance(facts)
    # A wrong row makes the next layer's keys wrong, so they say nothing new then.
    rows = (*step.against_eager, *([twin.worst] if twin else []))
    rows_right = all(row.error <= allowed for row in rows)
    if twin and twin.cache_place and rows_right and twin.cache_error > allowed:
        yield finding(
            "own slots",
            f"{describe_place(twin.cache_place)} is off by {twin.cache_error:.3g} from what an "
            f"eager forward writes there (allowed {allowed:.3g}).",
        )
    if layer := seen.spoilt_null_block:
        message = f"the null block of {layer} holds NaN or infinity, which a mask does not hide."
        yield finding("the null block", message, hazard=True)
