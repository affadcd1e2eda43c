"""Which step of a failed case its engine is asked to look into."""

from pathlib import Path

from msgspec.structs import replace

from cgcheck.checks.outputs import main_tolerance
from cgcheck.core.evidence import Evidence
from cgcheck.core.finding import ADDRESSES
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.messages import Explain
from cgcheck.results.run import Case


def what_to_explain(
    planned: PlannedCase, evidence: Evidence, case: Case, dump: Path | None = None
) -> Explain | None:
    """The first with a fault. It takes reruns, which need an engine with exact steps alive."""
    setup = planned.engine.setup
    if case.verdict != "fail" or evidence.failure or not evidence.facts or setup.vllm_scheduler:
        return None
    if setup.ranks.count > setup.ranks.tensor or setup.fast_prefill:
        return None  # A rank has only some of the rows that a truth has.
    faults = [f for f in case.findings if not f.hazard and f.kind != "wrong-mode"]
    wrong = (s for s in evidence.steps if any(fault.at == s.id for fault in faults))
    if not (step := next(wrong, None)) or step.id.role != "target" or not step.step.queries:
        return None
    unexplained = not any(fault.kind in ADDRESSES for fault in faults)
    facts = evidence.facts.in_step(step)
    allowed = main_tolerance(facts)
    return Explain(planned.scenario, replace(step.id, rank=None), allowed, unexplained, dump)
