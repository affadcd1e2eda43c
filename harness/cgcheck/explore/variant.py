"""An engine of the matrix with changed limits, and the scenarios that are cases of it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges, changed_setup
from cgcheck.core.spec import EngineSpec, GraphSupport
from cgcheck.planning.assignment import fits
from cgcheck.planning.matrix import MatrixEntry
from cgcheck.planning.planned_case import cases_of
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.script import Action, Script


@dataclass(frozen=True)
class Variant:
    base: EngineSpec
    support: GraphSupport
    changes: EngineChanges

    @functools.cached_property
    def spec(self) -> EngineSpec:
        setup = changed_setup(self.base.setup, self.changes)
        return replace(self.base, setup=setup, graphs=self.changes.graphs or self.base.graphs)

    def pinned(self, scenario: Scenario) -> Scenario:
        """With the `engine` table that has `--scenarios` run it here."""
        return replace(scenario, engine=replace(self.changes, setup=self.base.setup.name))

    def takes(self, scenario: Scenario) -> bool:
        cases = cases_of(self.spec, self.support, [scenario])
        runs = any(not case.unsupported for case in cases)
        return runs and fits([MatrixEntry(self.base.setup, ())], self.pinned(scenario))

    def case_of(self, script: Script) -> Scenario | None:
        """A case ends in a step of its engine's mode, so the script may get one more decode."""
        scenarios = (ended.scenario() for ended in self._endings(script))
        return next((each for each in scenarios if each and self.takes(each)), None)

    def _endings(self, script: Script) -> Iterator[Script]:
        tokens, new = 1 + self.spec.setup.drafts_for(1), max(script.contexts, default=-1) + 1

        def ended(context: int, *actions: Action) -> Script:
            steps = [*script.steps, *([action] for action in actions)]
            return script._replace(contexts={**script.contexts, new: context}, steps=steps)

        yield script
        for action in next((step[-2:] for step in reversed(script.steps) if step), ()):
            yield ended(0, Action(action.request, "decode", tokens))
        yield ended(1, Action(new, "decode", tokens))
        # A request with a context is live from the start, and there may be no room for that.
        yield ended(0, Action(new, "prompt", 1), Action(new, "decode", tokens))
