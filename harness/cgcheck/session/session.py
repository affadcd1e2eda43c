"""The one loop for a case: run it, judge it, prove a known bug, and explain a failure."""

from pathlib import Path
from typing import NamedTuple

from cgcheck.bugs.excuses import Excuse, KnownBugs
from cgcheck.bugs.proofs import patched_runs
from cgcheck.core.evidence import Evidence
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.engine_slot import EngineSlot
from cgcheck.results.run import Case
from cgcheck.results.verdict import decide
from cgcheck.scenarios.scenario import Scenario
from cgcheck.session.explaining import what_to_explain
from cgcheck.session.hangs import Hangs


class Rules(NamedTuple):
    """How a session judges."""

    strict: bool = False
    known: KnownBugs | None = None
    """Without them, a known bug fails like any other."""
    explains: bool = False
    """After a failure, the engine looks for the stale field and the first wrong layer."""
    gives_up: bool = False
    """An engine that keeps hanging gets no more cases."""


class Played(NamedTuple):
    planned: PlannedCase
    evidence: Evidence
    case: Case
    log: str
    """What the engine has printed meanwhile."""
    patched: Evidence | None = None
    """If only a known bug's patch lets the engine start, that of the case with the patch."""


class Session:
    """Holds one engine at a time. It starts at its first case, and again after a crash."""

    def __init__(self, slot: EngineSlot, rules: Rules) -> None:
        self._slot, self.rules, self._hangs = slot, rules, Hangs()
        self.history: tuple[Scenario, ...] = ()
        """All that the engine has run since its start, with the latest scenario last."""

    @property
    def starting(self) -> str:
        """What the engine does, until it is ready."""
        return self._slot.starting

    def play(
        self,
        planned: PlannedCase,
        repeat: tuple[str, ...] = (),
        shares_references: bool = False,
        dump: Path | None = None,
    ) -> Played:
        """`repeat` are the options that repeat the case, and `dump` is for a failure's tensors."""
        rules, slot, engine = self.rules, self._slot, planned.engine
        gave_up = self._hangs.why_not_run(engine.id) if rules.gives_up else None
        if planned.unsupported or gave_up:
            evidence = Evidence(failure=None if planned.unsupported else gave_up)
            return Played(planned, evidence, decide(planned, evidence, repeat=repeat), "")
        self.history = (*(self.history if slot.holds(engine) else ()), planned.scenario)
        run_patched, patched = patched_runs(slot, planned), None
        try:
            evidence = slot.run(engine, planned.scenario, shares_references)
            case = decide(planned, evidence, rules.known, rules.strict, repeat, run_patched)
            if rules.explains and (asked := what_to_explain(planned, evidence, case, dump)):
                slot.explain(asked, evidence)
                case = decide(planned, evidence, rules.known, rules.strict, repeat, run_patched)
            if rules.known and case.verdict == "known" and not evidence.facts:
                crashed = rules.known.with_known_crash(planned, evidence)
                patched = rules.known.excuse(planned, crashed, rules.strict, run_patched).evidence
        except BaseException:  # The engine is amid a scenario, as after a test's timeout.
            self.close()
            raise
        if evidence.facts:  # An engine that hangs as it starts is not started again anyway.
            self._hangs.add(case)
        return Played(planned, evidence, case, slot.new_log_text(), patched)

    def excuse(self, played: Played, known: KnownBugs) -> Excuse:
        """What is left of a failure beside the known bugs, whose patches it may try."""
        run_patched = patched_runs(self._slot, played.planned)
        return known.excuse(played.planned, played.evidence, self.rules.strict, run_patched)

    def close(self) -> None:
        self._slot.close()
        self.history = ()
