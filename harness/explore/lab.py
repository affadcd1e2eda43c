"""Runs scenarios on one engine at a time, and says what each showed."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.engine.client import Engine
from harness.evidence import Evidence
from harness.explore.target import Target
from harness.finding import Finding
from harness.matrix import PlannedCase
from harness.plugin.plan import Plan
from harness.results.run import Case
from harness.results.verdict import decide
from harness.scenario import Scenario

ERROR = "error"


class Symptom(NamedTuple):
    """What two failures have in common if they count as the same finding."""

    backend: str
    kind: str
    detail: str


class Trial(NamedTuple):
    target: Target
    history: tuple[Scenario, ...]
    """All that the engine has run since its start, with this scenario last."""
    evidence: Evidence
    case: Case
    symptoms: tuple[Symptom, ...]
    """Cause first."""
    known: bool

    @property
    def scenario(self) -> Scenario:
        return self.history[-1]


class Lab:
    def __init__(self, plan: Plan, gpu: str | None, cancelled: Callable[[], bool]) -> None:
        self._plan, self._gpu, self._cancelled = plan, gpu, cancelled
        self._engine: Engine | None = None
        self._history: tuple[Scenario, ...] = ()

    def run(self, target: Target, scenario: Scenario) -> Trial:
        request = self._plan.request
        if not self._engine or self._engine.spec.id != target.spec.id:
            self.close()
            launcher = Path(self._plan.site.launcher)
            self._engine = Engine(
                launcher, target.spec, self._gpu, request.hang_timeout, cancelled=self._cancelled
            )
        evidence = self._engine.run(scenario)
        history = (*self._history, scenario)
        self._history = () if evidence.mishap else history
        planned = PlannedCase(target.spec, scenario, None)
        case = decide(planned, evidence, strict=request.strict)
        return Trial(target, history, evidence, case, *self._symptoms(planned, evidence, case))

    def run_afresh(self, target: Target, scenarios: Sequence[Scenario]) -> Trial:
        """The trial of the last one."""
        self.close()
        return [self.run(target, scenario) for scenario in scenarios][-1]

    def has_just_run(self, trial: Trial) -> bool:
        return self._history is trial.history

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine, self._history = None, ()

    def _symptoms(
        self, planned: PlannedCase, evidence: Evidence, case: Case
    ) -> tuple[tuple[Symptom, ...], bool]:
        if case.verdict == "error":
            return (Symptom(case.backend, ERROR, _without_numbers(case.reason)),), False
        faults = [
            finding
            for finding in case.findings
            if (self._plan.request.strict or not finding.hazard) and not finding.only_explains
        ]
        known = self._plan.known
        new = [
            Symptom(case.backend, fault.kind, _detail(fault))
            for fault in faults
            if not any(e.explains(fault, planned, case.padded, evidence.steps) for e in known)
        ]
        return tuple(dict.fromkeys(new)), len(new) < len(faults)


def _detail(finding: Finding) -> str:
    """The line that an exception names is left out: an illegal access shows at any later one."""
    if finding.kind in ("crash", "capture-failed"):
        return _without_numbers(finding.message.partition(". It ")[0].partition("; then ")[0])
    return _without_numbers(finding.field) + " (hazard)" * finding.hazard


def _without_numbers(text: str) -> str:
    return re.sub(r"0x[0-9a-f]+|\d[\d,]*", "N", text)
