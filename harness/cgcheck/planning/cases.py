"""Crosses engines with scenarios, and narrows the result to what the user selected."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun, choose
from cgcheck.core.spec import least_support
from cgcheck.core.survey import Survey
from cgcheck.core.text import abridged
from cgcheck.planning.grid import Offer, rest_of_the_grid
from cgcheck.planning.matrix import MatrixEntry
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.planning.selection import Selection, Shard, names_engine
from cgcheck.scenarios.scenario import Scenario

_START_IN_CASES = 30
"""Starting an engine takes about as long as this many cases."""
_LONGEST_BATCH = 2000


def cross(
    entries: Iterable[MatrixEntry], survey: Survey, named: Iterable[str]
) -> list[PlannedCase]:
    """Every case of the backends that vLLM would pick here, and of those that are `named`."""
    by_setup = {entry.setup.name: entry for entry in entries}
    cases: list[PlannedCase] = []
    for backend in survey.backends:
        offers = []
        for accepted in backend.accepted:
            entry = by_setup.get(accepted.setup)
            picks = survey.picks.get(accepted.setup) if entry and entry.setup.first_choice else None
            passed_over = picks and picks.backend != backend.name
            wanted = (accepted.by_default and not passed_over) or backend.name in named
            if entry and wanted and entry.takes(backend.name, backend.from_plugin):
                engine = survey.engine(backend.name, entry.setup, "NONE")
                support = least_support(accepted.graph_support, entry.setup.most_support)
                offers.append(Offer(entry, engine, support))
        own = [case for offer in offers for case in _cases_of_offer(offer, backend.from_plugin)]
        own += rest_of_the_grid(offers)
        # An engine's cases follow one another, so that it starts once.
        order = {name: n for n, name in enumerate(dict.fromkeys(c.engine.id for c in own))}
        cases += sorted(own, key=lambda case: order[case.engine.id])
    return cases


def _cases_of_offer(offer: Offer, from_plugin: bool) -> list[PlannedCase]:
    """A plugin that claims too little for the setup's FULL graphs still gets its features."""
    entry = offer.entry
    resolved = dict.fromkeys(map(entry.setup.kind.resolved, entry.graphs))
    cases = [case for graphs in resolved for case in offer.cases(graphs, entry.scenarios)]
    pieces = entry.setup.has_piecewise_engine or entry.setup.verifies_adaptively or not entry.grid
    if from_plugin and cases and not pieces and all(case.unsupported for case in cases):
        cases += offer.cases("PIECEWISE", entry.scenarios)
    return cases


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
