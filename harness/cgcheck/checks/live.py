"""What can be asked of a real server's step, which has no reference."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from cgcheck.checks.describe import finding_at
from cgcheck.checks.pointers import changed_layouts, dangling_pointers, moved_pointers
from cgcheck.core.evidence import NOT_FINITE, StepEvidence
from cgcheck.core.finding import Check, Finding, Kind
from cgcheck.core.live import Comparison, Graph, LiveBatch, LiveFacts, Truth
from cgcheck.core.spec import MODES, Mode, ReleaseRules
from cgcheck.core.step import Role
from cgcheck.planning.promised_mode import promised_mode

_IN_EVERY_RELEASE = ReleaseRules(decodes_prompt_tokens=False)
COMPILER = "torch.compile"
_TRUTHS: dict[Truth, tuple[Kind, Check, str, str]] = {
    "graph": ("output-mismatch", "bits", "", "the same step without its graph"),
    "draft tokens": ("output-mismatch", "bits", "", "the same step without its graph"),
    "compiler": ("output-mismatch", "eager", COMPILER, "the same step without torch.compile"),
    "solo": ("reference-mismatch", "solo", "", "its request alone"),
}
"""For each, a mismatch's kind, check and field, and how its message names the truth."""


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


def drafter_without_its_graph(
    facts: LiveFacts, batch: LiveBatch, role: Role, ran: Mode, graphs: Sequence[Graph]
) -> Iterator[Finding]:
    """After a uniform decode in a FULL graph, it takes one too, if it has one that wide."""
    decodes = batch.dispatched == "full" and not batch.prompts and len(set(batch.counts)) == 1
    if ran == "full" or not (decodes and facts.engine and batch.counts[0] == 1 + facts.drafts):
        return
    if any(graph.query and graph.requests >= batch.padded_requests for graph in graphs):
        message = f"the pass ran {ran}, and the drafter has a FULL graph for such a batch."
        yield finding_at(batch.evidence(role, facts.rank), "wrong-mode", message, field=role)


def mismatches(facts: LiveFacts, batch: LiveBatch, seen: Comparison) -> Iterator[Finding]:
    if (row := seen.worst).error <= seen.allowed:
        return
    kind, check, field, truth = _TRUTHS[seen.truth]
    what = f"token {row.token} is off by {row.error:.3g} from {truth} (allowed {seen.allowed:.3g})"
    if seen.role != "target":
        below = f"{row.error:.3g} standard deviations (allowed {seen.allowed:.3g})"
        what = f"draft {row.token + 1} is not the eager drafter's: its logit is lower by {below}"
    if seen.truth == "draft tokens":
        what = f"draft {row.token + 1} is not the eager drafter's, and rounding does not flip it"
    if row.error >= NOT_FINITE:
        what = f"{what.partition(' is ')[0]} is NaN or infinite here or in {truth}"
    message = f"request {row.request}, {what}. Wrong requests: {len(seen.wrong)}."
    message += "" if seen.allowed else " VLLM_BATCH_INVARIANT promises equal bits."
    message += f" First wrong layer: {seen.layer}." if seen.layer else ""
    more = {"field": field, "layer": seen.layer, "requests": seen.wrong, "check": check}
    yield finding_at(batch.evidence(seen.role, facts.rank), kind, message, **more)


def not_finite(facts: LiveFacts, batch: LiveBatch) -> Finding:
    message = "a row that a token is sampled from holds NaN or infinity."
    step = batch.evidence("target", facts.rank)
    return finding_at(step, "non-finite", message, field=f"{batch.dispatched} steps")


def _promised(facts: LiveFacts, batch: LiveBatch) -> Mode:
    if not facts.engine:
        return "eager"
    return promised_mode(facts.engine, "ALWAYS", [batch.step()], rules=_IN_EVERY_RELEASE)
