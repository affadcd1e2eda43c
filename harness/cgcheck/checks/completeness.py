"""Which checks ran whole on a case, and why did each of the others not?"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cgcheck.checks.outputs import eager_tolerance
from cgcheck.core.evidence import EngineFacts, Evidence, Inspection, StepEvidence
from cgcheck.core.finding import CHECKS, Check
from cgcheck.core.spec import EngineSpec

_NO_GRAPH = "no graph ran"
_CHANCE = "the kernels give other bits from run to run"


class Completeness(NamedTuple):
    ran: tuple[Check, ...]
    """Whole, on every step that they apply to."""
    waived: dict[Check, str]
    """All the others, with the reason."""
    gap: str
    """The first check that was due and did not run, with the cause."""


class _Missed(NamedTuple):
    reason: str
    due: bool = True
    """Nothing justifies it, so the case cannot pass."""


def completeness(engine: EngineSpec, evidence: Evidence) -> Completeness:
    if not (facts := evidence.facts):
        cause = "the engine did not start"
        return Completeness((), dict.fromkeys(CHECKS, cause), cause)
    no_layer = _unless(facts.backends, f"no layer of the model is of {engine.backend}'s kind")
    missed: defaultdict[Check, _Missed | None] = defaultdict(lambda: None, {"backend": no_layer})
    gaps = [no_layer.reason] if no_layer else []
    for step in evidence.steps:
        for check, miss in _checks_of(engine, facts.in_step(step), step):
            missed[check] = missed[check] or miss
            if miss and miss.due:
                gaps.append(f"{step.id.label}: the check `{check}` did not run, as {miss.reason}")
    if not evidence.last_step:
        gaps.append("the last step never ran")
    waived: dict[Check, str] = {}
    for check in CHECKS:
        if evidence.failure and check != "backend":
            waived[check] = "the engine stopped"
        elif check not in missed:
            waived[check] = _why_never_due(check, engine, facts)
        elif miss := missed[check]:
            waived[check] = miss.reason
    ran = tuple(check for check in CHECKS if check not in waived)
    return Completeness(ran, waived, next(iter(gaps), ""))


def _why_never_due(check: Check, engine: EngineSpec, facts: EngineFacts) -> str:
    reasons: dict[Check, str] = {"addresses": _NO_GRAPH, "bits": _NO_GRAPH}
    if engine.graphs_in_use == "NONE":
        reasons["eager"] = _NO_GRAPH
    if facts.no_reference:
        reasons["reference"] = f"Transformers cannot judge, as {facts.no_reference}"
    if not facts.solo_noise:
        reasons["solo"] = "Transformers judges"
    if not facts.block_sizes:
        reasons["writes"] = "the model has no KV cache"
    if not facts.batch_invariant:
        reasons["invariance"] = "not promised"
    return reasons.get(check, "no step has a request")


def _checks_of(
    engine: EngineSpec, facts: EngineFacts, step: StepEvidence
) -> Iterator[tuple[Check, _Missed | None]]:
    """Each that applies to the step, and why it did not run whole, if it did not."""
    of_target, seen = step.id.role == "target", step.inspection or Inspection()
    yield "mode", None
    if step.replayed and step.unread_nodes:
        yield (
            "addresses",
            _Missed(f"cgcheck cannot read {', '.join(step.unread_nodes)} of the graph"),
        )
    elif step.replayed and of_target:
        yield "addresses", _unless(step.fields, "no metadata was recorded")
    # vLLM uses none of a drafter's rows where no request samples.
    if step.against_reference or step.against_eager or (of_target and step.step.queries):
        by_solo = facts.no_reference and facts.solo_noise if of_target else facts.drafter_noise
        if not by_solo:
            yield "reference", _unless(step.against_reference, "the rows were never compared")
        if facts.solo_noise if of_target else facts.drafter_noise and step.id.is_last:
            yield "solo", _unless(step.against_solo, "its requests never ran alone")
        if facts.batch_invariant and of_target and step.id.is_last:
            yield "invariance", _unless(step.against_alone, "no request repeated its steps alone")
        if engine.graphs_in_use != "NONE":
            ran = step.against_eager and step.repeat_replayed == ()
            yield "eager", _unless(ran, "the step was not repeated without graphs")
        if step.id.role == facts.drafter.roles[0] and not step.id.context:
            yield "poison", _poison(seen, "the drafter did not run again")
    if not of_target:
        return
    if facts.block_sizes or engine.setup.kind.attention != "encoder_only":
        yield "writes", _unless(seen.audited, "the cache was not audited")
    if step.step.queries and not step.id.context:
        yield "poison", _poison(seen, "the step was not run again")
        if step.replayed:
            yield "bits", _bits(facts, seen)


def _unless(ran: object, cause: str) -> _Missed | None:
    return None if ran else _Missed(cause)


def _poison(seen: Inspection, cause: str) -> _Missed | None:
    if not seen.poisoned:
        return _Missed(cause)
    return _no_eager_forward(seen) or (_Missed(_CHANCE, False) if seen.poison_undecided else None)


def _bits(facts: EngineFacts, seen: Inspection) -> _Missed | None:
    """Equal bits are due only from equal, repeatable launches, and wrong rows make them moot."""
    if seen.bits_compared and not seen.rerun_replayed:
        return None
    if not (rerun := seen.eager_rerun) or seen.rerun_replayed:
        return _no_eager_forward(seen) or _Missed("the graph was not held against an eager forward")
    if rerun.capture_error:
        rows_right = rerun.worst.error <= eager_tolerance(facts)
        return _Missed(f"the step could not be captured afresh: {rerun.capture_error}", rows_right)
    if any(change.kind == "wait" for change in rerun.launch_changes):
        return _Missed("an eager forward waits for the GPU, so it cannot be captured", False)
    if seen.bounds_exception:
        return _Missed(f"a forward with the graph's bounds raises {seen.bounds_exception}", False)
    if not seen.repeatable:
        return _Missed(_CHANCE, False)
    return _Missed("an eager forward launches other kernels than the graph", False)


def _no_eager_forward(seen: Inspection) -> _Missed | None:
    if seen.eager_exception:
        return _Missed(f"an eager forward on padded metadata raises {seen.eager_exception}", False)
    return _Missed("a rank has nothing but padding", False) if seen.only_padding else None
