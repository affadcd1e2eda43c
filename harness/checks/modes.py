"""Did each step run in the mode that vLLM promises for it?"""

from collections.abc import Iterator

from harness.checks.witness import describe
from harness.evidence import EngineFacts, StepEvidence
from harness.finding import Finding
from harness.promise import promised_mode
from harness.spec import EngineSpec


def wrong_mode(engine: EngineSpec, facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    """The dispatcher's word is not enough: a graph of that mode must have been replayed."""
    promised = promised_mode(engine, facts.claim, step.step, step.role, facts.rules)
    ran = " and ".join(step.replayed) or "eager"
    if ran == step.dispatched == promised:
        return
    how = f"ran {ran}" if ran == step.dispatched else f"was sent to {step.dispatched} but ran {ran}"
    yield Finding(
        "wrong-mode",
        f"the step {how}, and vLLM promises {promised}. The engine was configured with "
        f"{engine.graphs} and resolved to {facts.resolved_graphs}; the backend declares "
        f"{facts.claim}.",
        describe(step),
    )
