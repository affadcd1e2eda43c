"""Did the engine live through the case?"""

from collections.abc import Iterator

from harness.evidence import Evidence
from harness.finding import Finding


def mishaps(evidence: Evidence) -> Iterator[Finding]:
    mishap = evidence.mishap
    if mishap and mishap.kind != "error" and mishap.kind != "refusal":
        yield Finding(mishap.kind, mishap.cause, mishap.during, log=mishap.log)
    if line := evidence.facts and evidence.facts.compiled_in_capture:
        message = (
            f"torch.compile ran inside a capture, for {line}. That fails as soon as the compiler "
            "has a kernel to tune."
        )
        yield Finding("capture-failed", message, "capturing graphs", hazard=True)
