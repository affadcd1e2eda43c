"""Runs scenarios on one engine at a time, and says what each showed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.bugs.excuses import KnownBugs
from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.proofs import patched_runs
from cgcheck.core.evidence import LOADING, SETTING_UP, EngineFailure, Evidence
from cgcheck.core.finding import Finding
from cgcheck.core.known import EXCUSED, KnownBug
from cgcheck.core.text import without_numbers
from cgcheck.explore.variant import Variant
from cgcheck.planning.cases import PlannedCase
from cgcheck.planning.plan import Plan
from cgcheck.process.group import Cancelled
from cgcheck.results.run import Case
from cgcheck.results.verdict import decide
from cgcheck.scenarios.scenario import Scenario

ERROR = "error"


class Symptom(NamedTuple):
    """What two failures have in common if they count as the same finding."""

    backend: str
    kind: str
    detail: str


class Trial(NamedTuple):
    variant: Variant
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


class TrialRunner:
    def __init__(
        self, plan: Plan, worker: int, cancelled: Callable[[], bool], isolated: bool = False
    ) -> None:
        survey, self._strict = plan.host.survey, plan.options.strict
        vllm = InstalledVllm(survey.environment, survey.package)
        self._known = KnownBugs(map(_for_exploring, plan.options.known), vllm)
        self._slot = plan.engine_slot(worker, cancelled, isolated=isolated)
        self._history: tuple[Scenario, ...] = ()
        self._plan, self._worker, self._cancelled = plan, worker, cancelled
        self._stopped_during = ""

    def run(self, variant: Variant, scenario: Scenario) -> Trial:
        history = (*(self._history if self._slot.holds(variant.spec) else ()), scenario)
        evidence = self._slot.run(variant.spec, scenario)
        self._history = () if evidence.failure else history
        self._stopped_during = evidence.failure.during if evidence.failure else ""
        planned = PlannedCase(variant.spec, scenario, None)
        case = decide(planned, evidence, strict=self._strict)
        return Trial(variant, history, evidence, case, *self._symptoms(planned, evidence, case))

    def run_afresh(self, variant: Variant, scenarios: Sequence[Scenario]) -> Trial:
        """The trial of the last one."""
        self.close()
        return [self.run(variant, scenario) for scenario in scenarios][-1]

    @contextlib.contextmanager
    def probe(self) -> Iterator["TrialRunner"]:
        """The block ends once its engine has got past the point where this one's was refused.

        Most of a start comes after that. Under MPS, such an end would stop all other engines.
        """
        point = next((p for p in (LOADING, SETTING_UP) if self._stopped_during.startswith(p)), None)
        seen: set[str] = set()

        def is_over() -> bool:
            seen.add(now := probe._slot.starting)
            return self._cancelled() or (point in seen and now != point)

        with contextlib.closing(TrialRunner(self._plan, self._worker, is_over, True)) as probe:
            try:
                yield probe
            except Cancelled:
                if self._cancelled():
                    raise

    def has_just_run(self, trial: Trial) -> bool:
        return self._history is trial.history

    def close(self) -> None:
        self._slot.close()
        self._history = ()

    def _symptoms(
        self, planned: PlannedCase, evidence: Evidence, case: Case
    ) -> tuple[tuple[Symptom, ...], bool]:
        if case.verdict == "error":
            return (Symptom(case.backend, ERROR, without_numbers(case.reason)),), False
        if case.verdict != "fail":
            return (), False
        run_patched = patched_runs(self._slot, planned)
        excuse = self._known.excuse(planned, evidence, self._strict, run_patched)
        failure = excuse.evidence.failure
        new = (Symptom(case.backend, fault.kind, _detail(fault, failure)) for fault in excuse.left)
        known = any(bug.outcome in (*EXCUSED, "partly") for bug in excuse.bugs)
        return tuple(dict.fromkeys(new)), known


def _for_exploring(bug: KnownBug) -> KnownBug:
    """A generated scenario has no name that a trigger could know, so its kind of step decides."""
    triggers = (replace(t, scenario=None) if t.step else t for t in bug.triggers)
    return replace(bug, triggers=tuple(triggers))


def _detail(finding: Finding, failure: EngineFailure | None) -> str:
    """The line that an exception names is left out: an illegal access shows at any later one."""
    if failure and finding.kind == failure.kind != "hang" and not finding.hazard:
        return without_numbers(failure.exception or failure.cause)
    return without_numbers(finding.field) + " (hazard)" * finding.hazard
