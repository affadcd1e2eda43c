"""Confirms a failure in a fresh engine, and shrinks it.

An engine remembers its earlier steps, so a failure counts only once a fresh one has shown it.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence

from harness.explore.lab import Lab, Symptom, Trial
from harness.explore.script import joined
from harness.explore.shrink import simpler_engines, smaller_scenarios
from harness.explore.target import Target
from harness.scenario import Scenario


class Investigation:
    def __init__(
        self, lab: Lab, sighting: Trial, symptom: Symptom, keep: Callable[[Trial], None]
    ) -> None:
        """`keep` gets each better repeat that a fresh engine has confirmed."""
        self._lab, self._symptom, self._keep = lab, symptom, keep
        self._best = sighting

    def confirm(self) -> bool:
        """If it needs what the engine ran before, that is put in front of it."""
        target, history = self._best.target, self._best.history
        tails = [history[-count:] for count in _doublings(len(history))]
        whole = (target.case_of(joined(tail, target.spec.setup.limits)) for tail in tails[1:])
        candidates = [tails[0], *([each] for each in whole if each), *tails[1:]]
        return any(self._confirms(target, scenarios) for scenarios in candidates)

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
            for target, scenario in simpler_engines(self._best.target, self._best.scenario):
                if target.spec.id not in tried:
                    tried.add(target.spec.id)
                    if self._confirms(target, [scenario]):
                        break
            else:
                return self._best is not first

    def _shrink_scenario(self) -> None:
        """First on an engine that is kept, which is many times as fast."""
        target, scenario = self._best.target, self._best.scenario
        if self._best.evidence.mishap or self._recurs():
            chain = list(smaller_scenarios(target, scenario, lambda s: self._shows(target, s)))
            if not chain or self._confirms(target, chain[-1:]):
                return
            bisect.bisect(chain[:-1], False, key=lambda s: not self._confirms(target, [s]))
        self._lab.close()
        for _ in smaller_scenarios(target, self._best.scenario, self._shows_on_its_own):
            pass

    def _recurs(self) -> bool:
        """A fault that strikes an engine only once would let every later candidate pass."""
        best = self._best
        if not self._lab.has_just_run(best):
            self._lab.run_afresh(best.target, best.history)
        return self._shows(best.target, best.scenario)

    def _shows(self, target: Target, scenario: Scenario) -> bool:
        return self._symptom in self._lab.run(target, scenario).symptoms

    def _shows_on_its_own(self, scenario: Scenario) -> bool:
        target = self._best.target
        trial = self._lab.run(target, scenario)
        if not trial.symptoms:
            return False
        if len(trial.history) == 1:
            shown = self._accepts(trial)
        else:
            shown = self._confirms(target, [scenario])
        self._lab.close()
        return shown

    def _confirms(self, target: Target, scenarios: Sequence[Scenario]) -> bool:
        return self._accepts(self._lab.run_afresh(target, scenarios))

    def _accepts(self, trial: Trial) -> bool:
        if shown := self._symptom in trial.symptoms:
            self._best = trial
            self._keep(trial)
        return shown


def _doublings(most: int) -> Iterator[int]:
    count = 1
    while count < most:
        yield count
        count *= 2
    yield most
