"""Gives up on an engine that hangs in case after case, since each costs the whole hang timeout."""

from collections import Counter

from cgcheck.core.evidence import EngineFailure
from cgcheck.results.run import Case

_MOST_IN_A_ROW, _MOST_IN_ALL = 3, 5


class Hangs:
    """Counts only hangs that fail their case, so giving up never changes the run's exit status."""

    def __init__(self) -> None:
        self._in_a_row: Counter[str] = Counter()
        self._in_all: Counter[str] = Counter()

    def add(self, case: Case) -> None:
        hung = case.verdict == "fail" and any(finding.kind == "hang" for finding in case.findings)
        self._in_a_row[case.engine] = self._in_a_row[case.engine] + 1 if hung else 0
        self._in_all[case.engine] += hung

    def why_not_run(self, engine: str) -> EngineFailure | None:
        if self._in_a_row[engine] < _MOST_IN_A_ROW and self._in_all[engine] < _MOST_IN_ALL:
            return None
        cause = f"this engine has hung in {self._in_all[engine]} earlier cases"
        return EngineFailure("error", "not run", cause)
