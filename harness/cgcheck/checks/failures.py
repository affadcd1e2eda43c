"""Did the engine live through the case?"""

from collections.abc import Iterator

from cgcheck.core.evidence import Evidence
from cgcheck.core.finding import Finding


def engine_failures(evidence: Evidence) -> Iterator[Finding]:
    failure = evidence.failure
    if failure and failure.kind != "error" and failure.kind != "refusal":
        said = failure.kind, failure.cause, failure.during
        yield Finding(*said, log=failure.log, at=failure.at, ranks=failure.ranks)
    if line := evidence.facts and evidence.facts.compiled_in_capture:
        message = (
            f"torch.compile ran inside a capture, for {line}. That fails as soon as the compiler "
            "has a kernel to tune."
        )
        yield Finding("capture-failed", message, "capturing graphs", hazard=True)
