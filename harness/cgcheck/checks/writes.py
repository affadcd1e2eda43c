"""Did the step write its own slots of the cache, rightly, and nothing else?"""

from collections.abc import Iterator

from cgcheck.checks.describe import describe_position, finding_at
from cgcheck.checks.outputs import eager_tolerance
from cgcheck.core.evidence import SETTING_UP, EngineFacts, StepEvidence
from cgcheck.core.finding import Finding


def stray_writes(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    if not (seen := step.inspection):
        return

    def finding(field: str, message: str, hazard: bool = False) -> Finding:
        return finding_at(step, "stray-write", message, hazard=hazard, field=field)

    if stray := seen.stray:
        yield finding(
            "other slots",
            f"the step changed {describe_position(stray.first)}, and may not. "
            f"Blocks with such a change: {stray.blocks}.",
        )
    if seen.unwritten:
        yield finding("own slots", f"the step did not write {describe_position(seen.unwritten)}.")
    rerun, allowed = seen.eager_rerun, eager_tolerance(facts)
    # A wrong row makes the next layer's keys wrong, so they say nothing new then.
    rows = (*step.against_eager, *([rerun.worst] if rerun else []))
    rows_right = all(row.error <= allowed for row in rows)
    if rerun and rerun.cache_position and rows_right and rerun.cache_error > allowed:
        yield finding(
            "own slots",
            f"{describe_position(rerun.cache_position)} is off by {rerun.cache_error:.3g} from "
            f"what an eager forward writes there (allowed {allowed:.3g}).",
        )
    if layer := seen.nonfinite_null_block:
        message = f"the null block of {layer} holds NaN or infinity, which a mask does not hide."
        yield finding("the null block", message, hazard=True)


def unknown_layouts(facts: EngineFacts) -> Iterator[Finding]:
    if facts.unknown_layouts:
        message = (
            f"cgcheck could not tell the slots of {facts.unknown_layouts[0]} apart, so only a "
            "write outside the step's own blocks shows there."
        )
        yield Finding("stray-write", message, SETTING_UP, hazard=True, field="the layout")
