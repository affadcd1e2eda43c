"""Runs scenarios on one engine at a time, and says what each showed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.bugs.excuses import KnownBugs
from cgcheck.bugs.installed import InstalledVllm
from cgcheck.core.evidence import LOADING, SETTING_UP, EngineFailure, Evidence
from cgcheck.core.finding import Finding
from cgcheck.core.known import EXCUSED, KnownBug
from cgcheck.core.text import without_numbers
from cgcheck.explore.variant import Variant
from cgcheck.planning.plan import Plan
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.group import Cancelled
from cgcheck.results.run import Case
from cgcheck.scenarios.scenario import Scenario
from cgcheck.session.machine import machine_of
from cgcheck.session.session import Played, Rules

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
        survey, rules = plan.host.survey, Rules(plan.options.strict)
        vllm = InstalledVllm(survey.environment, survey.package)
        self._known = KnownBugs(map(_for_exploring, plan.options.known), vllm)
        self._session = machine_of(plan).session(worker, rules, cancelled, expects_crashes=isolated)
        self._plan, self._worker, self._cancelled = plan, worker, cancelled
        self._failure: EngineFailure | None = None

    def run(self, variant: Variant, scenario: Scenario) -> Trial:
        played = self._session.play(PlannedCase(variant.spec, scenario, None))
        self._failure, history = played.evidence.failure, self._session.history
        return Trial(variant, history, played.evidence, played.case, *self._symptoms(played))

    def run_afresh(self, variant: Variant, scenarios: Sequence[Scenario]) -> Trial:
        """The trial of the last one."""
        self.close()
        return [self.run(variant, scenario) for scenario in scenarios][-1]

    @contextlib.contextmanager
    def probe(self) -> Iterator["TrialRunner"]:
        """The block ends once its engine has got past the point where this one's was refused.

        Most of a start comes after that. Under MPS, such an end would stop all other engines.
        """
        during = self._failure.during if self._failure else ""
        point = next((point for point in (LOADING, SETTING_UP) if during.startswith(point)), None)
        seen: set[str] = set()

        def is_over() -> bool:
            seen.add(now := probe._session.starting)
            return self._cancelled() or (point in seen and now != point)

        with contextlib.closing(TrialRunner(self._plan, self._worker, is_over, True)) as probe:
            try:
                yield probe
            except Cancelled:
                if self._cancelled():
                    raise

    def has_just_run(self, trial: Trial) -> bool:
        return self._session.history is trial.history and not self._failure

    def close(self) -> None:
        self._session.close()

    def _symptoms(self, played: Played) -> tuple[tuple[Symptom, ...], bool]:
        case = played.case
        if case.verdict == "error":
            return (Symptom(case.backend, ERROR, without_numbers(case.reason)),), False
        if case.verdict != "fail":
            return (), False
        excuse = self._session.excuse(played, self._known)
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
    return without_numbers(finding.field) + (" (hazard)" if finding.hazard else "")
