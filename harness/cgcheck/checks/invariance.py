"""Under VLLM_BATCH_INVARIANT, has a request the same bits in every batch and mode?"""

from collections.abc import Iterator

from cgcheck.checks.describe import describe_row, finding_at
from cgcheck.core.evidence import EngineFacts, StepEvidence
from cgcheck.core.finding import Finding


def batch_dependence(facts: EngineFacts, step: StepEvidence) -> Iterator[Finding]:
    if not facts.batch_invariant or step.id.role != "target":
        return
    for other, rows in (("without graphs", step.against_eager), ("alone", step.against_alone)):
        if worst := max((row for row in rows if row.error), key=lambda r: r.error, default=None):
            message = f"{describe_row(worst)} when it runs {other}, and vLLM promises equal bits."
            yield finding_at(step, "output-mismatch", message, field="batch invariance")
