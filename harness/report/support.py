"""Sets the graph support that each backend declares beside what its cases have shown."""

from collections import defaultdict
from typing import get_args

from msgspec import Struct

from harness.report.text import counted
from harness.results.run import Case, Run
from harness.spec import Claim

_CLAIMS: tuple[Claim, ...] = get_args(Claim)
_SINGLE_TOKEN, _UNIFORM, _ALWAYS = 1, 2, 3
_NOT_THE_GRAPH = ("reference-mismatch", "wrong-mode")
HEADINGS = ("backend", "declared graph support", "verified")


class Support(Struct, frozen=True):
    backend: str
    declared: str
    verified: str
    refuted_by: tuple[Case, ...]

    @property
    def cells(self) -> tuple[str, str, str]:
        return self.backend, self.declared, self.verified + ", REFUTED" * bool(self.refuted_by)

    @property
    def refutation(self) -> str:
        return (
            f"Refuted: {self.backend} declares {self.declared}, and FULL graphs go wrong in "
            f"{counted(len(self.refuted_by), 'case')}, such as {self.refuted_by[0].id}."
        )


def graph_support(run: Run) -> list[Support]:
    """Of the backends that have a case in `full` mode."""
    by_backend: defaultdict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        by_backend[case.backend.strip().upper()].append(case)
    declared = {name.strip().upper(): claims for name, claims in run.declared.items()}
    return [
        _support(name, declared.get(name, ()), cases)
        for name, cases in sorted(by_backend.items())
        if any(case.mode == "full" for case in cases)
    ]


def _support(backend: str, declared: tuple[Claim, ...], cases: list[Case]) -> Support:
    """A fault that also shows without FULL graphs verifies nothing, and refutes nothing."""
    full = [case for case in cases if case.mode == "full" and not _known_without_graphs(case)]
    others = (finding for case in cases if case.mode != "full" for finding in case.findings)
    elsewhere = {finding.kind for finding in others if not finding.hazard}
    wrong = sorted(filter(_cause, full), key=lambda case: (_tested(case), len(case.id), case.id))
    ceiling = _tested(wrong[0]) if wrong else len(_CLAIMS)
    shown = (_shown(case) for case in full if case.verdict == "pass")
    level = max((level for level in shown if level < ceiling), default=0)
    refuting = (case for case in wrong if _cause(case) not in (*elsewhere, *_NOT_THE_GRAPH))
    verified = _CLAIMS[level] if level else "nothing"
    return Support(backend, " or ".join(declared) or "unknown", verified, tuple(refuting))


def _cause(case: Case) -> str:
    return next((finding.kind for finding in case.findings if not finding.hazard), "")


def _known_without_graphs(case: Case) -> bool:
    """A mismatch with Transformers is the cause only if the graph agrees with eager execution."""
    return case.verdict == "known" and _cause(case) == "reference-mismatch"


def _shown(case: Case) -> int:
    """The claim that a pass speaks for. Decode graphs also take one-token prompt chunks."""
    if case.batch == "speculative":
        return _UNIFORM
    return _ALWAYS if case.batch != "decode" and _takes_any_batch(case) else _SINGLE_TOKEN


def _tested(case: Case) -> int:
    """The claim that a failure speaks against."""
    return _ALWAYS if _takes_any_batch(case) else _shown(case)


def _takes_any_batch(case: Case) -> bool:
    return case.engine.upper().endswith("/FULL")
