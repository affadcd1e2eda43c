"""One scenario on one engine, and which scenarios an engine has a say about."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from cgcheck.core.spec import EngineSpec, GraphSupport, Mode, least_support
from cgcheck.planning.promised_mode import why_unsupported
from cgcheck.scenarios.placement import last_batches
from cgcheck.scenarios.scenario import Scenario


class PlannedCase(Struct, frozen=True):
    engine: EngineSpec
    scenario: Scenario
    unsupported: str | None

    @property
    def id(self) -> str:
        forced = f"@{self.engine.forced}" if self.engine.forced else ""
        return f"{self.engine.id}/{self.scenario.slug}{forced}"

    @property
    def mode(self) -> Mode:
        return self.engine.mode_of(*last_batches(self.scenario, self.engine.setup.ranks.data))


def cases_of(
    engine: EngineSpec, support: GraphSupport, scenarios: Iterable[Scenario]
) -> Iterator[PlannedCase]:
    support = least_support(support, engine.setup.most_support)
    for scenario in scenarios:
        last, kind = last_batches(scenario, engine.setup.ranks.data), scenario.steps[-1].kind
        uniform = engine.setup.is_full_decode(*last)
        # Engines with decode graphs have a say about decodes. FULL has one about the rest, and
        # about decodes too where one graph serves both.
        elsewhere = engine.setup.has_piecewise_engine or kind in ("decode", "speculative")
        if engine.mode_of(*last) != engine.mode and elsewhere:
            continue
        if engine.graphs == "FULL" and uniform and support != "ALWAYS":
            continue
        yield PlannedCase(engine, scenario, why_unsupported(engine, support, last))
