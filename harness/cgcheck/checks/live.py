"""What can be asked of a real server's step, which has no truth and no rerun."""

from collections.abc import Iterator

from msgspec.structs import replace

from cgcheck.checks.describe import finding_at
from cgcheck.checks.pointers import changed_layouts, dangling_pointers, moved_pointers
from cgcheck.core.evidence import StepEvidence
from cgcheck.core.finding import Finding
from cgcheck.core.live import LiveBatch, LiveFacts
from cgcheck.core.spec import MODES, Mode, ReleaseRules
from cgcheck.planning.promised_mode import promised_mode

_IN_EVERY_RELEASE = ReleaseRules(decodes_prompt_tokens=False)


def stale_addresses(step: StepEvidence) -> Iterator[Finding]:
    """No output can confirm a doubt here, so hazards are left out."""
    moved = {field.captured.address for field in step.fields if field.captured and not field.stayed}
    # One cause frees a piece of memory for each graph, so the kernel alone tells findings apart.
    dangling = (
        replace(finding, field=f"memory of {freed.held_by}")
        for finding, freed in zip(dangling_pointers(step), step.freed, strict=True)
        if freed.address not in moved
    )
    found = (*moved_pointers(step), *changed_layouts(step), *dangling)
    return (finding for finding in found if not finding.hazard)


def below_the_promise(facts: LiveFacts, batch: LiveBatch, replayed: bool) -> Iterator[Finding]:
    ran: Mode = batch.dispatched if replayed else "eager"
    # Most mixed batches end here, since a `Step` takes long to make.
    if batch.prompts and ran == "piecewise" and facts.graphs != "FULL":
        return
    promised = max(batch.dispatched, _promised(facts, batch), key=MODES.index)
    if ran != promised:
        message = f"the step ran {ran}, and with {facts.graphs} vLLM promises {promised}."
        yield finding_at(
            batch.evidence("target", facts.rank), "wrong-mode", message, field=promised
        )


def not_finite(facts: LiveFacts, batch: LiveBatch) -> Finding:
    message = "a row that a token is sampled from holds NaN or infinity."
    step = batch.evidence("target", facts.rank)
    return finding_at(step, "non-finite", message, field=f"{batch.dispatched} steps")


def _promised(facts: LiveFacts, batch: LiveBatch) -> Mode:
    if not facts.engine:
        return "eager"
    return promised_mode(facts.engine, "ALWAYS", [batch.step()], rules=_IN_EVERY_RELEASE)
