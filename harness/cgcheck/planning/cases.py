"""Crosses engines with scenarios, and narrows the result to what the user selected."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun, choose
from cgcheck.core.spec import EngineSpec, GraphSupport, Mode, least_support
from cgcheck.core.survey import Survey
from cgcheck.core.text import abridged
from cgcheck.planning.matrix import MatrixEntry
from cgcheck.planning.promised_mode import why_unsupported
from cgcheck.planning.selection import Selection, Shard, names_engine
from cgcheck.scenarios.placement import last_batches
from cgcheck.scenarios.scenario import Scenario

_START_IN_CASES = 30
"""Starting an engine takes about as long as this many cases."""
_LONGEST_BATCH = 2000


class PlannedCase(Struct, frozen=True):
    engine: EngineSpec
    scenario: Scenario
    unsupported: str | None

    @property
    def id(self) -> str:
        return f"{self.engine.id}/{self.scenario.slug}"

    @property
    def mode(self) -> Mode:
        return self.engine.mode_of(*last_batches(self.scenario, self.engine.setup.ranks.data))


def cross(
    entries: Iterable[MatrixEntry], survey: Survey, named: Iterable[str]
) -> list[PlannedCase]:
    """Every case of the backends that vLLM would pick here, and of those that are `named`."""
    by_setup = {entry.setup.name: entry for entry in entries}
    cases: list[PlannedCase] = []
    for backend in survey.backends:
        for offer in backend.accepted:
            entry = by_setup.get(offer.setup)
            if entry and entry.takes(backend.name) and (offer.by_default or backend.name in named):
                for graphs in entry.graphs:
                    engine = EngineSpec(backend.name, entry.setup, graphs)
                    cases += cases_of(engine, offer.graph_support, entry.scenarios)
    return cases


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


def backend_names(given: Iterable[str], survey: Survey) -> tuple[str, ...]:
    """As the registry spells them. Refuses one that cannot run here."""
    backends = {backend.name: backend for backend in survey.backends}
    names = sorted({choose("backend", name, backends) for name in given})
    for name in names:
        if backends[name].broken:
            raise BrokenRun(backends[name].complaint)
        if not backends[name].accepted:
            runnable = ", ".join(b.name for b in survey.backends if b.accepted) or "none"
            raise BadInput(
                f"the backend {name} cannot run here: {backends[name].reason}. "
                f"Backends that can: {runnable}"
            )
    return tuple(names)


def select(
    cases: list[PlannedCase], selection: Selection, scenarios: Sequence[Scenario] = ()
) -> tuple[list[PlannedCase], Selection]:
    """The selected cases, and the selection as it turns out. `scenarios` are the user's own."""
    whole = replace(selection, shard=None)
    chosen = [c for c in cases if whole.covers(c.engine.backend, c.mode, c.id)]
    if not chosen:
        named = (c for c in cases if c.engine.backend in (selection.backends or [c.engine.backend]))
        engines = dict.fromkeys(case.engine.id for case in named)
        raise BadInput(
            f"no case matches the selection ({whole.describe() or 'everything'}). "
            f"Engines with cases: {', '.join(engines) or 'none'}"
        )
    if unmatched := next(_unmatched(chosen, selection, scenarios), None):
        raise BadInput(f"{unmatched} matches no case of the selection ({whole.describe()})")
    if not selection.only:
        slugs = {case.scenario.slug for case in chosen}
        selection = replace(selection, scenarios=tuple(filter(slugs.__contains__, whole.scenarios)))
    if all(case.unsupported for case in chosen):
        raise BadInput(f"no selected case can run: {chosen[0].id}: {chosen[0].unsupported}")
    if not selection.shard:
        return chosen, selection
    shard = _deal(chosen, selection.shard)
    return [c for c in chosen if c.engine.id in shard.engines], replace(selection, shard=shard)


def _unmatched(
    chosen: list[PlannedCase], selection: Selection, scenarios: Sequence[Scenario]
) -> Iterator[str]:
    """The options that add no case. A file may hold scenarios for other engines too."""
    engines, slugs = {c.engine.id for c in chosen}, {c.scenario.slug for c in chosen}
    backends, modes = {c.engine.backend for c in chosen}, {c.mode for c in chosen}
    files = {scenario.file for scenario in scenarios if scenario.slug in slugs}
    yield from (f"--backend {name}" for name in selection.backends if name not in backends)
    yield from (f"--mode {mode}" for mode in selection.modes if mode not in modes)
    yield from (f"--only {slug}" for slug in selection.only if slug not in slugs)
    for name in selection.engines:
        if not any(names_engine(name, engine) for engine in engines):
            yield f"--engine {name}"
    for scenario in scenarios:
        if not scenario.file and scenario.slug not in slugs:
            yield f"--batch {abridged(scenario.text, 200)}"
        elif scenario.file and scenario.file not in files:
            yield f"--scenarios {scenario.file}"


def selecting_options(case: PlannedCase, of_a_model: bool) -> tuple[str, ...]:
    """Those that select this case and no other. The setups of a model add to one name."""
    engine, scenario = case.engine, case.scenario
    own = "--backend", engine.backend, "--mode", case.mode
    setup = "--engine", f"{engine.setup.name}{'+' if of_a_model else ''}/{engine.graphs}"
    if scenario.is_short and not (scenario.file and len(scenario.text) > _LONGEST_BATCH):
        return *own, *setup, "--batch", scenario.text
    file = [f"--scenarios={scenario.file}"] if scenario.file else []
    return *own, *setup, *file, "--only", scenario.slug


def running_engines(cases: Iterable[PlannedCase]) -> Counter[str]:
    """The engines that have to start, each with its number of cases."""
    return Counter(case.engine.id for case in cases if not case.unsupported)


def _deal(cases: list[PlannedCase], shard: Shard) -> Shard:
    """The costliest engine that is left goes to the shard with the least work."""
    running = running_engines(cases)
    if shard.count > len(running):
        raise BadInput(
            f"--num-shards is {shard.count}, and the selection has only {len(running)} "
            "engines to share out"
        )
    costs = {case.engine.id: 0 for case in cases}
    costs |= {engine: _START_IN_CASES + count for engine, count in running.items()}
    hands: list[list[str]] = [[] for _ in range(shard.count)]
    for engine in sorted(costs, key=lambda engine: (-costs[engine], engine)):
        min(hands, key=lambda hand: sum(costs[held] for held in hand)).append(engine)
    return replace(shard, engines=tuple(sorted(hands[shard.id])))
