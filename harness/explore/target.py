"""An engine of the matrix with changed limits, and the scenarios that are cases of it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from harness.explore.script import Act, Script
from harness.matrix import cases_of
from harness.matrix_file import Row
from harness.own_engine import changed_setup
from harness.placement import fits
from harness.scenario import OwnEngine, Scenario
from harness.spec import Claim, EngineSpec


@dataclass(frozen=True)
class Target:
    base: EngineSpec
    claim: Claim
    changes: OwnEngine

    @functools.cached_property
    def spec(self) -> EngineSpec:
        return replace(self.base, setup=changed_setup(self.base.setup, self.changes))

    def pinned(self, scenario: Scenario) -> Scenario:
        """With the `engine` table that has `--scenarios` run it here."""
        return replace(scenario, engine=replace(self.changes, setup=self.base.setup.name))

    def takes(self, scenario: Scenario) -> bool:
        cases = cases_of(self.spec, self.claim, [scenario])
        runs = any(not case.unsupported for case in cases)
        return runs and fits([Row(self.base.setup, ())], self.pinned(scenario))

    def case_of(self, script: Script) -> Scenario | None:
        """A case ends in a step of its engine's mode, so the script may get one more decode."""
        scenarios = (ended.scenario() for ended in self._endings(script))
        return next((each for each in scenarios if each and self.takes(each)), None)

    def _endings(self, script: Script) -> Iterator[Script]:
        tokens, new = 1 + self.spec.setup.drafts, max(script.contexts, default=-1) + 1

        def ended(context: int, *acts: Act) -> Script:
            steps = [*script.steps, *([act] for act in acts)]
            return Script({**script.contexts, new: context}, steps, script.shares)

        yield script
        for act in next((step[-2:] for step in reversed(script.steps) if step), ()):
            yield ended(0, Act(act.request, "decode", tokens))
        yield ended(1, Act(new, "decode", tokens))
        # A request with a context is live from the start, and there may be no room for that.
        yield ended(0, Act(new, "prompt", 1), Act(new, "decode", tokens))
