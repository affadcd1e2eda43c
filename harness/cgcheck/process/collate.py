"""Puts what an engine's ranks have sent together, as the evidence of one case."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from cgcheck.core.evidence import EngineFacts, StepEvidence
from cgcheck.core.ranks import Ranks
from cgcheck.core.step import StepId
from cgcheck.process import messages


def add(steps: list[StepEvidence], message: Any) -> None:
    """`steps` are those of the rank that has sent the message."""
    if isinstance(message, StepEvidence):
        steps.append(message)
        return
    # A repeat that was given other batches has steps of its own, and the engine will say so.
    for step in (step for step in steps if step.id == message.step):
        match message:
            case messages.Inspected(_, inspection):
                step.inspection = inspection
            case messages.Repeated(_, replayed):
                step.repeat_replayed = replayed
            case messages.Compared(_, "eager", errors):
                step.against_eager = errors
            case messages.Compared(_, "solo", errors):
                step.against_solo = errors
            case messages.Compared(_, "alone", errors):
                step.against_alone = errors
            case messages.Compared(_, "reference", errors):
                step.against_reference = errors


def add_explanation(steps: list[StepEvidence], rank: int, message: messages.Explained) -> None:
    """`steps` are those of all ranks."""
    for step in steps:
        if replace(step.id, rank=None) == message.step and step.id.rank in (None, rank):
            step.explanation = message.explanation


def joined_steps(by_rank: Sequence[list[StepEvidence]], ranks: Ranks) -> list[StepEvidence]:
    """Step by step, and within a step rank by rank."""
    if ranks.count == 1:
        return by_rank[0]
    by_id: defaultdict[StepId, dict[int, StepEvidence]] = defaultdict(dict)
    for rank, steps in enumerate(by_rank):
        for step in steps:
            by_id[step.id][rank] = step
    joined = []
    for sent in by_id.values():
        batches = {ranks.data_rank(rank): step.step for rank, step in sent.items()}
        whole = tuple(batches.values()) if len(batches) == ranks.data > 1 else ()
        for rank, step in sent.items():
            joined.append(replace(step, id=replace(step.id, rank=rank), batches=whole))
    return joined


def joined_facts(by_rank: Sequence[EngineFacts]) -> EngineFacts:
    """The ranks measure the same noises, and any of them may have started wrongly."""
    first, backends = by_rank[0], dict(by_rank[0].backends)
    for rank, facts in enumerate(by_rank):
        others = facts.backends.items() - first.backends.items()
        backends |= {f"{layer} of rank {rank}": name for layer, name in sorted(others)}
    compiled = next(filter(None, (facts.compiled_in_capture for facts in by_rank)), "")
    return replace(first, backends=backends, compiled_in_capture=compiled)
