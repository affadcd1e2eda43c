"""Gives a backend the modes that its setups leave out, so that its whole grid is filled."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.core.spec import ONE_MODE, EngineSpec, ForcedMode, GraphConfig, GraphSupport
from cgcheck.planning.matrix import MatrixEntry
from cgcheck.planning.planned_case import PlannedCase, cases_of
from cgcheck.scenarios.scenario import Scenario

_BOTH: GraphConfig = "FULL_AND_PIECEWISE"


class Offer(NamedTuple):
    """A setup that one backend takes."""

    entry: MatrixEntry
    engine: EngineSpec
    """With any graph mode."""
    support: GraphSupport

    @property
    def in_the_gate(self) -> bool:
        return bool(self.entry.gate) and self.engine.backend not in self.entry.gate_except

    def cases(
        self, graphs: GraphConfig, scenarios: Iterable[Scenario], forced: ForcedMode | None = None
    ) -> list[PlannedCase]:
        engine = replace(self.engine, graphs=graphs, forced=forced)
        return list(cases_of(engine, self.support, scenarios))

    def has(self, graphs: GraphConfig) -> bool:
        """Nightly has all of the gate's cases, so it goes by the gate's engines too."""
        return graphs in (self.entry.gate if self.in_the_gate else self.entry.graphs)

    def added_engine(self, graphs: GraphConfig) -> list[PlannedCase]:
        absent = graphs not in self.entry.graphs
        return self.cases(graphs, self.entry.grid_scenarios) if absent else []


def rest_of_the_grid(offers: Sequence[Offer]) -> Iterator[PlannedCase]:
    """The backend's first setup fills the grid, on one engine if it can.

    vLLM's scheduler cannot be made to end in a given batch, so its setups are no use here.
    """
    able = (each for each in offers if each.entry.grid and not each.engine.setup.vllm_scheduler)
    homes = sorted(able, key=lambda offer: (not offer.in_the_gate, not offer.has(_BOTH)))
    if not homes:
        return
    home = homes[0]
    yield from home.added_engine(_BOTH)
    for mode, graphs in ONE_MODE.items():
        forced = [] if home.has(graphs) else _forced(home, mode)
        yield from (case for case in forced if not case.unsupported)
        # Builders branch on the configured mode, so nightly has an engine for each.
        nightly = home.entry.profile == "nightly" and home.in_the_gate
        if nightly or (mode == "piecewise" and home.support == "NEVER"):
            yield from home.added_engine(graphs)
    if always := next((offer for offer in homes if offer.support == "ALWAYS"), None):
        yield from always.added_engine("FULL")


def _forced(home: Offer, mode: ForcedMode) -> list[PlannedCase]:
    """The scenarios that do not end in this mode on that engine anyway."""
    scenarios = home.entry.grid_scenarios
    unforced = home.cases(_BOTH, scenarios)
    done = {case.scenario.slug for case in unforced if case.mode == mode}
    return home.cases(_BOTH, (each for each in scenarios if each.slug not in done), mode)
