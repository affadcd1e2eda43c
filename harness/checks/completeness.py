"""Which checks ran on a case, and did any not run that was due?"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from harness.checks.outputs import eager_tolerance
from harness.core.evidence import EngineFacts, Evidence, Inspection, StepEvidence
from harness.core.finding import CHECKS, Check
from harness.core.spec import EngineSpec


class Completeness(NamedTuple):
    ran: tuple[Check, ...]
    """On every step that they apply to."""
    gap: str
    """The first check that was due and did not run, with the cause."""


def completeness(engine: EngineSpec, evidence: Evidence) -> Completeness:
    if not (facts := evidence.facts):
        return Completeness((), "the engine did not start")
    outcomes: defaultdict[Check, list[bool]] = defaultdict(
        list, {"backend": [bool(facts.backends)]}
    )
    gaps = [] if facts.backends else [f"no layer of the model is of {engine.backend}'s kind"]
    for step in evidence.steps:
        for check, ran, cause in _checks_of(engine, facts.in_step(step), step):
            outcomes[check].append(ran)
            if cause and not ran:
                gaps.append(f"{step.id.label}: the check `{check}` did not run, as {cause}")
    if not evidence.last_step:
        gaps.append("the last step never ran")
    ran_always = (check for check in CHECKS if outcomes[check] and all(outcomes[check]))
    return Completeness(tuple(ran_always), next(iter(gaps), ""))


def _checks_of(
    engine: EngineSpec, facts: EngineFacts, step: StepEvidence
) -> Iterator[tuple[Check, bool, str]]:
    """Each that applies: whether it ran, and the cause if not. Without a cause it was waived."""
    of_target, seen = step.id.role == "target", step.inspection or Inspection()
    yield "mode", True, ""
    if step.replayed and step.unread_nodes:
        yield "addresses", False, f"cgcheck cannot read {', '.join(step.unread_nodes)} of the graph"
    elif step.replayed and of_target:
        yield "addresses", bool(step.fields), "no metadata was recorded"
    # vLLM uses none of a drafter's rows where no request samples.
    if step.against_reference or step.against_eager or (of_target and step.step.queries):
        by_solo = facts.no_reference and facts.solo_noise if of_target else facts.drafter_noise
        if not by_solo:
            yield "reference", bool(step.against_reference), "the rows were never compared"
        if facts.solo_noise if of_target else facts.drafter_noise and step.id.is_last:
            yield "solo", bool(step.against_solo), "its requests never ran alone"
        if facts.batch_invariant and of_target and step.id.is_last:
            yield "invariance", bool(step.against_alone), "no request repeated its steps alone"
        if engine.graphs != "NONE":
            ran = bool(step.against_eager) and step.repeat_replayed == ()
            yield "eager", ran, "the step was not repeated without graphs"
        repeated = not (step.id.context or engine.setup.vllm_scheduler)
        if step.id.role == facts.drafter.roles[0] and repeated:
            yield "poison", seen.poisoned, "the drafter did not run again"
    if engine.setup.vllm_scheduler or not of_target:
        return
    yield "writes", seen.audited, "the cache was not audited"
    if step.step.queries and not step.id.context:
        yield "poison", seen.poisoned, "the step was not run again"
        if step.replayed:
            yield "bits", seen.bits_compared and not seen.rerun_replayed, _without_bits(facts, seen)


def _without_bits(facts: EngineFacts, seen: Inspection) -> str:
    """Equal bits are due only from equal, repeatable launches, and wrong rows make them moot."""
    if not (rerun := seen.eager_rerun):
        return "" if seen.padding_refused else "the graph was not held against an eager forward"
    if rerun.capture_error and rerun.worst.error <= eager_tolerance(facts):
        return f"the step could not be captured afresh: {rerun.capture_error}"
    return ""
