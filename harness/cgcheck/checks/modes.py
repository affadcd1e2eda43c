"""Did each step run in the mode that vLLM promises for it?"""

import itertools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from cgcheck.checks.describe import finding_at
from cgcheck.core.evidence import EngineFacts, StepEvidence
from cgcheck.core.finding import Finding
from cgcheck.core.spec import EngineSpec
from cgcheck.planning.promised_mode import promised_mode


def wrong_mode(engine: EngineSpec, facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """The dispatcher's word is not enough: a graph of that mode must have been replayed."""
    role, support = step.id.role, facts.graph_support
    if len(batches := step.batches or [step.step]) < engine.setup.ranks.data:
        return  # The promise depends on the batch of a rank that has stopped.
    rules, drafter = facts.rules, facts.drafter
    promised = promised_mode(engine, support, batches, role, rules, drafter, facts.has_pieces)
    ran = " and ".join(step.replayed) or "eager"
    # vLLM asks only whether its target has pieces, and pads a drafter's pass all the same.
    uncut = promised == "piecewise" and role != "target" and not drafter.has_pieces
    if step.dispatched == promised and ran == ("eager" if uncut else promised):
        return
    how = f"ran {ran}" if ran == step.dispatched else f"was sent to {step.dispatched} but ran {ran}"
    message = (
        f"the step {how}, and vLLM promises {promised}. The engine was configured with "
        f"{engine.graphs} and resolved to {facts.resolved_graphs}; the backend declares "
        f"{facts.graph_support}."
    )
    yield finding_at(step, "wrong-mode", message)


def unequal_padding(steps: Iterable[StepEvidence]) -> Iterator[Finding]:
    """A graph has captured its collectives for ranks that all have as many rows as its own."""
    for _, alike in itertools.groupby(steps, lambda step: replace(step.id, rank=None)):
        ranks = list(alike)
        sizes = {step.id.rank: step.padded_tokens for step in ranks}
        if len(set(sizes.values())) > 1 and any(step.replayed for step in ranks):
            listed = ", ".join(f"rank {rank} has {size}" for rank, size in sizes.items())
            message = f"under a graph all ranks must have as many rows, and {listed}."
            smallest = min(ranks, key=lambda step: step.padded_tokens)
            yield finding_at(smallest, "wrong-mode", message, field="the ranks' padding")


def graphs_in_eager_runs(step: StepEvidence) -> Iterator[Finding]:
    """A graph that is compared with itself always agrees."""
    if step.repeat_replayed:
        what = f"the eager repeat replayed a {' and a '.join(step.repeat_replayed)} graph"
    elif step.inspection and step.inspection.rerun_replayed:
        what = "an eager forward on the step's metadata replayed a graph"
    else:
        return
    message = f"{what}, though vLLM was told to run without one."
    yield finding_at(step, "wrong-mode", message, field="eager execution")
