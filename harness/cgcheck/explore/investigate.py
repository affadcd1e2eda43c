"""Confirms a failure in a fresh engine, and shrinks it.

An engine remembers its earlier steps, so a failure counts only once a fresh one has shown it.
"""

import bisect
from collections.abc import Callable, Sequence

from cgcheck.explore.minimize import simpler_engines, smaller_scenarios
from cgcheck.explore.trials import Symptom, Trial, TrialRunner
from cgcheck.explore.variant import Variant
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.script import joined


class Investigation:
    def __init__(
        self, runner: TrialRunner, sighting: Trial, symptom: Symptom, keep: Callable[[Trial], None]
    ) -> None:
        """`keep` gets each better repeat that a fresh engine has confirmed."""
        self._runner, self._symptom, self._keep = runner, symptom, keep
        self._best = sighting

    def confirm(self) -> bool:
        """If it needs what the engine ran before, that is put in front of it."""
        variant, history = self._best.variant, self._best.history
        tails = [history[-(1 << bit) :] for bit in range((len(history) - 1).bit_length() + 1)]
        whole = (variant.case_of(joined(tail, variant.spec.setup.limits)) for tail in tails[1:])
        candidates = [tails[0], *([each] for each in whole if each), *tails[1:]]
        return any(self._confirms(variant, scenarios) for scenarios in candidates)

    def shrink(self) -> None:
        """Follows `confirm`. A repeat of several scenarios is left as it is."""
        if len(self._best.history) > 1:
            return
        self._shrink_scenario()
        while self._simplify_engine():
            self._shrink_scenario()

    def _simplify_engine(self) -> bool:
        first, tried = self._best, set()
        while True:
            for variant, scenario in simpler_engines(self._best.variant, self._best.scenario):
                if variant.spec.id not in tried:
                    tried.add(variant.spec.id)
                    if self._confirms(variant, [scenario]):
                        break
            else:
                return self._best is not first

    def _shrink_scenario(self) -> None:
        """First on an engine that is kept, which is many times as fast."""
        variant, scenario = self._best.variant, self._best.scenario
        if self._best.evidence.failure or self._recurs():
            chain = list(smaller_scenarios(variant, scenario, lambda s: self._shows(variant, s)))
            if not chain or self._confirms(variant, chain[-1:]):
                return
            bisect.bisect(chain[:-1], False, key=lambda s: not self._confirms(variant, [s]))
        self._runner.close()
        for _ in smaller_scenarios(variant, self._best.scenario, self._shows_on_its_own):
            pass

    def _recurs(self) -> bool:
        """A fault that strikes an engine only once would let every later candidate pass."""
        best = self._best
        if not self._runner.has_just_run(best):
            self._runner.run_afresh(best.variant, best.history)
        return self._shows(best.variant, best.scenario)

    def _shows(self, variant: Variant, scenario: Scenario) -> bool:
        return self._symptom in self._runner.run(variant, scenario).symptoms

    def _shows_on_its_own(self, scenario: Scenario) -> bool:
        variant = self._best.variant
        trial = self._runner.run(variant, scenario)
        if not trial.symptoms:
            return False
        if len(trial.history) == 1:
            shown = self._accepts(trial)
        else:
            shown = self._confirms(variant, [scenario])
        self._runner.close()
        return shown

    def _confirms(self, variant: Variant, scenarios: Sequence[Scenario]) -> bool:
        return self._accepts(self._runner.run_afresh(variant, scenarios))

    def _accepts(self, trial: Trial) -> bool:
        if shown := self._symptom in trial.symptoms:
            self._best = trial
            self._keep(trial)
        return shown
