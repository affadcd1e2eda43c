"""Gives a backend the modes that its setups leave out, so that its whole grid is filled."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.core.spec import ONE_MODE, EngineSpec, ForcedMode, GraphConfig, GraphSupport, Setup
from cgcheck.core.user_model import text_of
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

    def cases(
        self, graphs: GraphConfig, scenarios: Iterable[Scenario], forced: ForcedMode | None = None
    ) -> list[PlannedCase]:
        engine = replace(self.engine, graphs=graphs, forced=forced)
        return list(cases_of(engine, self.support, scenarios))

    def added_engine(self, graphs: GraphConfig) -> list[PlannedCase]:
        absent = graphs not in self.entry.graphs
        return self.cases(graphs, self.entry.grid_scenarios) if absent else []


def rest_of_the_grid(offers: Sequence[Offer]) -> Iterator[PlannedCase]:
    """The backend's first setup fills the grid, on one engine if it can."""
    able = (offer for offer in offers if _can_fill(offer.entry))
    if not (homes := sorted(able, key=lambda offer: _rank(offer.entry, offer.engine.backend))):
        return
    home, backend = homes[0], homes[0].engine.backend
    yield from home.added_engine(_BOTH)
    for mode, graphs in ONE_MODE.items():
        forced = [] if graphs in _own_graphs(home.entry, backend) else _forced(home, mode)
        yield from (case for case in forced if not case.unsupported)
        # Builders branch on the configured mode, so nightly has an engine for each.
        nightly = home.entry.profile == "nightly" and home.entry.in_the_gate(backend)
        if nightly or (mode == "piecewise" and home.support == "NEVER"):
            yield from home.added_engine(graphs)
    if always := next((offer for offer in homes if offer.support == "ALWAYS"), None):
        yield from always.added_engine("FULL")


def likely_home(entries: Iterable[MatrixEntry], backend: str, accepted: Setup) -> Setup:
    """The setup that fills the grid of a backend that takes `accepted`, if it takes this too."""

    def kind(setup: Setup) -> object:
        latent = bool(text_of(setup.model).get("kv_lora_rank"))
        return setup.recurrent, setup.sparse, setup.fixed_backends, latent

    able = (e for e in entries if _can_fill(e) and e.takes(backend))
    alike = [entry for entry in able if kind(entry.setup) == kind(accepted)]
    return min(alike, key=lambda entry: _rank(entry, backend)).setup if alike else accepted


def _can_fill(entry: MatrixEntry) -> bool:
    """vLLM's scheduler cannot be made to end in a given batch."""
    return bool(entry.grid) and not entry.setup.vllm_scheduler and entry.setup.kind.is_plain


def _rank(entry: MatrixEntry, backend: str) -> tuple[bool, bool]:
    return not entry.in_the_gate(backend), _BOTH not in _own_graphs(entry, backend)


def _own_graphs(entry: MatrixEntry, backend: str) -> tuple[GraphConfig, ...]:
    """Nightly has all of the gate's cases, so it goes by the gate's engines too."""
    return entry.gate if entry.in_the_gate(backend) else entry.graphs


def _forced(home: Offer, mode: ForcedMode) -> list[PlannedCase]:
    """The scenarios that do not end in this mode on that engine anyway."""
    scenarios = home.entry.grid_scenarios
    unforced = home.cases(_BOTH, scenarios)
    done = {case.scenario.slug for case in unforced if case.mode == mode}
    return home.cases(_BOTH, (each for each in scenarios if each.slug not in done), mode)
