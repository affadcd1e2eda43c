"""Rounds on a setup with added features, less those that vLLM turns down."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.features import COMPILERS
from cgcheck.core.spec import EngineSpec
from cgcheck.explore.config_check import refused_features, refused_modes, survey_of, why_no_case
from cgcheck.explore.pair_record import Entry, Record, Refusal, pairs_in, refusals_in
from cgcheck.explore.pairs import (
    GRAPHS,
    Base,
    Combination,
    Pair,
    base_id,
    base_of,
    combinations,
    offered,
)
from cgcheck.explore.refusals import NOT_COMPILED, for_the_same_model, why_turned_down
from cgcheck.explore.rounds import Round, explorable, play
from cgcheck.explore.trials import Trial, TrialRunner
from cgcheck.explore.variant import Variant
from cgcheck.planning.plan import Plan

_SHARE_OF_STEPS = 0.25
"""Most of what is wrong with a combination shows in its first scenarios."""


class PairTally(NamedTuple):
    new: int
    ran: int
    left: list[Pair]
    """They have neither run nor been turned down."""
    record: Path


def _bases(plan: Plan, combines: bool) -> list[Base]:
    """With the graph modes that the selection allows."""
    engines = list(explorable(plan).values())
    distinct = {base_id(engine): engine for engine in engines}
    modes, features = plan.selection.modes, plan.matrix.explore.features * combines
    found = []
    for engine in distinct.values():
        others = [replace(engine, graphs=graphs) for graphs in GRAPHS] if combines else engines
        selected = (e for e in others if plan.selection.takes_engine(e.backend, e.id))
        own = (e for e in selected if base_id(e) == base_id(engine))
        graphs = [each.graphs for each in own if each.mode in (modes or (each.mode,))]
        found.append(base_of(engine, graphs, features))
    return found


class Combiner:
    def __init__(self, plan: Plan, seed: int, combines: bool) -> None:
        self._plan, self._seed, self._bases = plan, seed, _bases(plan, combines)
        self._record = Record(plan.host.survey.environment)
        self._earlier = self._record.before(seed)
        self._up_front = Entry(seed)
        self.refusals: set[Refusal] = set()
        """Those that rounds have met."""

    def ask_config(self, say: Callable[[str], None]) -> None:
        asked_about = {name for entry in self._earlier for name in entry.asked_about}
        if new := [base for base in self._bases if base.id not in asked_about]:
            say("asking vLLM which features each setup takes")
        modes = {each for base in self._bases for each in refused_modes(self._plan, base)}
        self._up_front.refusals = modes | refused_features(self._plan, new)
        self._up_front.asked_about = {base.id for base in new}

    def rounds(self) -> Iterator[Round]:
        ran, refusals = pairs_in(self._earlier), refusals_in([*self._earlier, self._up_front])
        for number, each in enumerate(combinations(Random(self._seed), self._bases, ran, refusals)):
            yield functools.partial(self._round, each, f"{self._seed} {number}")

    def save(self, ran: set[Pair]) -> None:
        refusals = self._up_front.refusals | self.refusals.copy()
        self._record.add(self._seed, ran, refusals, self._up_front.asked_about)

    def tally(self, ran: set[Pair]) -> PairTally:
        """Of the selection, after `save`."""
        entries = self._record.entries
        ever = pairs_in(entries)
        possible = ever & set(offered(self._bases, {})) | set(
            offered(self._bases, refusals_in(entries))
        )
        new = ran & possible - pairs_in(self._earlier)
        return PairTally(len(new), len(possible & ever), sorted(possible - ever), self._record.file)

    def _round(self, combination: Combination, seed: str, runner: TrialRunner) -> Iterator[Trial]:
        """Whatever is turned down is traced to the fewest additions, and the rest still runs."""
        base, added = combination
        configured = functools.cache(functools.partial(self._configured, base))
        probes: list[Trial] = []

        def start(some: tuple[str, ...], on: TrialRunner) -> Iterator[Trial] | str:
            variant = self._known(base, some) or configured(some)
            return variant if isinstance(variant, str) else self._start(variant, seed, on)

        @functools.cache
        def refused(some: tuple[str, ...], by_an_engine: bool) -> str:
            """An engine takes many times as long as a config, so one starts only if it must."""
            if not by_an_engine:
                return self._known(base, some) or _why(configured(some))
            with runner.probe() as probe:
                if isinstance(started := start(some, probe), str):
                    return started
                probes.extend(itertools.islice(started, 1))
            return ""

        while isinstance(trials := start(added, runner), str):
            refused.cache_clear()  # A probe vouches only for what comes before its end.
            by_an_engine = not refused(added, False)
            if trials == NOT_COMPILED:
                least, why = tuple(name for name in added if name in COMPILERS), trials
            else:
                least = _fewest(added, functools.partial(refused, by_an_engine=by_an_engine))
                why = refused(least, by_an_engine) or trials
            if not self._known(base, least):
                others = self._bases if by_an_engine else ()
                self.refusals.update(
                    [*for_the_same_model(Refusal(base.id, least, why), base, others)]
                )
            yield from (probes.pop(0) for _ in range(len(probes)))
            if not least:
                return
            added = tuple(name for name in added if name != least[-1])
        yield from trials

    def _known(self, base: Base, added: tuple[str, ...]) -> str:
        alike = (each for each in sorted(self.refusals.copy()) if each.base == base.id)
        return next((each.why for each in alike if set(each.added) <= set(added)), "")

    def _configured(self, base: Base, added: tuple[str, ...]) -> Variant | str:
        """Or why vLLM's config turns it down."""
        graphs = next((g for g in GRAPHS if g in added and g != base.engine.graphs), None)
        features = tuple(sorted(name for name in added if name not in GRAPHS))
        changes = EngineChanges(features=features, graphs=graphs)
        try:
            variant = self._surveyed(base.engine, changes)
        except (BadInput, BrokenRun) as error:
            return str(error).partition("\n")[0]
        return (variant.spec.graphs in added and why_no_case(variant)) or variant

    def _start(self, variant: Variant, seed: str, runner: TrialRunner) -> Iterator[Trial] | str:
        """The trials, of which the first has run, or why there are none."""
        trials = play(self._plan, variant, Random(seed), runner, _SHARE_OF_STEPS)
        for first in trials:
            why = why_turned_down(first.evidence, variant.changes.features)
            return why or itertools.chain([first], trials)
        return iter(())

    def _surveyed(self, engine: EngineSpec, changes: EngineChanges) -> Variant:
        setup = Variant(engine, "ALWAYS", changes).spec.setup
        survey = survey_of(self._plan, [setup], [engine.backend])
        if why := (survey.refusals | survey.absent).get(setup.name):
            raise BadInput(why)
        (backend,) = (each for each in survey.backends if each.name == engine.backend)
        named = engine.backend in self._plan.selection.backends
        for offer in backend.accepted:
            if offer.by_default or named:
                return Variant(engine, offer.graph_support, changes)
        raise BadInput(backend.reason or "vLLM does not pick the backend")


def _fewest(added: tuple[str, ...], refused: Callable[[tuple[str, ...]], str]) -> tuple[str, ...]:
    """The shortest beginning that is refused, or the last of that if it is enough."""
    prefixes = [added[:count] for count in range(len(added) + 1)]
    least = prefixes[bisect.bisect(prefixes[:-1], False, key=lambda some: bool(refused(some)))]
    return least[-1:] if refused(least[-1:]) else least


def _why(outcome: object) -> str:
    return outcome if isinstance(outcome, str) else ""
