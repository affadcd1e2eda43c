"""What a check gives back."""

import dataclasses
from typing import Self

from cgcheck.report.failure import describe_failure
from cgcheck.results.run import Case, Verdict


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault or hazard."""

    kind: str
    message: str
    step: str
    """The first step that has it, in words."""
    field: str
    """What it is about, such as `seq_lens of model.layers.0.self_attn.attn`."""
    layer: str
    """Of wrong rows, the first layer whose output is wrong, if that was found."""
    hazard: bool
    """It is suspicious, and has changed no real row."""


@dataclasses.dataclass(frozen=True, repr=False)
class Result(str):
    """The outcome of one scenario on one engine. It prints as `cgcheck run` prints a failure.

    It is that text too, because pytest cuts any other message of an `assert` short.
    """

    _text: str
    id: str
    verdict: Verdict
    """`pass`, `fail`, `unsupported` or `error`."""
    findings: tuple[Finding, ...]
    """Causes first, and hazards last."""
    reason: str
    """Why it is unsupported or an error."""
    mode: str
    """That of the last step: `eager`, `piecewise` or `full`."""
    padded: bool | None
    """Whether the last step was padded, if it ran."""
    log: str
    """What the engine has printed meanwhile."""

    def __new__(cls, _text: str, *fields: object, **named: object) -> Self:
        return super().__new__(cls, _text)

    @property
    def passed(self) -> bool:
        """Every check that was due has run, and found nothing but hazards."""
        return self.verdict == "pass"

    @property
    def kinds(self) -> tuple[str, ...]:
        """Those of the findings that are no hazards, each once."""
        return tuple(dict.fromkeys(each.kind for each in self.findings if not each.hazard))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._text


def result_of(case: Case, log: str) -> Result:
    findings = (
        Finding(f.kind, f.message, f.step, f.field, f.layer, f.hazard) for f in case.findings
    )
    text = f"{case.id}: {case.verdict}\n{describe_failure(case)}".strip()
    return Result(
        text, case.id, case.verdict, tuple(findings), case.reason, case.mode, case.padded, log
    )
