"""Runs scenarios on one engine at a time, and says what each showed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.core.evidence import LOADING, SETTING_UP, EngineFailure, Evidence
from harness.core.finding import Finding
from harness.core.text import without_numbers
from harness.core.user_model import text_of
from harness.explore.variant import Variant
from harness.planning.cases import PlannedCase
from harness.planning.plan import Plan
from harness.process.group import Cancelled
from harness.results.bugs import Stack, bug_of, known_bugs
from harness.results.known import for_exploring, matches, unexcused
from harness.results.run import Case
from harness.results.verdict import decide
from harness.scenarios.scenario import Scenario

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
        self._strict, self._known = plan.options.strict, list(map(for_exploring, plan.known))
        self._survey = plan.host.survey
        self._bugs = known_bugs() if plan.options.known and not plan.options.known_files else ()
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
        trial = Trial(variant, history, evidence, case, *self._symptoms(planned, evidence, case))
        return trial._replace(symptoms=(), known=True) if self._is_a_known_bug(trial) else trial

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

    def _is_a_known_bug(self, trial: Trial) -> bool:
        """Known failures name the matrix's engines. Traits judge others, and a failed start."""
        variant, evidence = trial.variant, trial.evidence
        combined = variant.changes.features or variant.changes.graphs
        if trial.case.verdict != "fail" or (evidence.facts and not combined):
            return False
        # Recurrent setups are not surveyed, and their attention layers are of the usual kind.
        usual = next(iter(self._survey.kernels.values()), ())
        kernels = self._survey.kernels.get(variant.base.setup.name, usual)
        head_size = text_of(variant.spec.setup.model).get("head_dim", 0)
        failure = PlannedCase(variant.spec, trial.scenario, None), evidence, trial.case
        stack = Stack(self._survey.environment.vllm, kernels, head_size)
        return bool(bug_of(failure, stack, self._bugs))

    def _symptoms(
        self, planned: PlannedCase, evidence: Evidence, case: Case
    ) -> tuple[tuple[Symptom, ...], bool]:
        if case.verdict == "error":
            return (Symptom(case.backend, ERROR, without_numbers(case.reason)),), False
        failing = (finding for finding in case.findings if self._strict or not finding.hazard)
        faults = [finding for finding in failing if not finding.only_explains]
        entries = [entry for entry in self._known if matches(entry, planned, evidence)]
        new = [
            Symptom(case.backend, fault.kind, _detail(fault, evidence.failure))
            for fault in unexcused(entries, faults, planned, evidence)
        ]
        return tuple(dict.fromkeys(new)), len(new) < len(faults)


def _detail(finding: Finding, failure: EngineFailure | None) -> str:
    """The line that an exception names is left out: an illegal access shows at any later one."""
    if failure and finding.kind == failure.kind != "hang" and not finding.hazard:
        return without_numbers(failure.exception or failure.cause)
    return without_numbers(finding.field) + " (hazard)" * finding.hazard
