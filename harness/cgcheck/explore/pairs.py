"""Pairs of features, and the combinations that run those which have not yet run together."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple, get_args

from cgcheck.core.features import FEATURES, can_have, features_of
from cgcheck.core.spec import EngineSpec, GraphConfig

Pair = tuple[str, str]
GRAPHS: tuple[GraphConfig, ...] = get_args(GraphConfig)
Refusals = Mapping[str, Collection[frozenset[str]]]
"""By base, the sets of additions that it does not take."""
_MOST_ADDED = 6
"""Each one makes an engine slower, and likelier to be refused."""


class Base(NamedTuple):
    """A backend and a setup of the matrix."""

    engine: EngineSpec
    additions: tuple[str, ...]
    """The graph modes and the features that it can be given."""
    anonymous: bool = False
    """Its backend and its model are in no pair."""

    @property
    def id(self) -> str:
        return base_id(self.engine)

    @property
    def own(self) -> dict[str, str]:
        setup = self.engine.setup
        family = f"{setup.model.get('model_type')} model"
        names = {} if self.anonymous else {"backend": self.engine.backend, "family": family}
        return names | features_of(setup)


class Combination(NamedTuple):
    base: Base
    added: tuple[str, ...]
    """What it aims at comes first. One of them is a graph mode."""

    @property
    def pairs(self) -> set[Pair]:
        return _pairs(self.base.own, self.added)


def base_id(engine: EngineSpec) -> str:
    return f"{engine.backend}/{engine.setup.name}"


def base_of(engine: EngineSpec, graphs: Iterable[str], features: Iterable[str]) -> Base:
    return Base(engine, (*graphs, *(name for name in features if can_have(engine.setup, [name]))))


def pairs_of(engine: EngineSpec) -> set[Pair]:
    return _pairs(Base(engine, ()).own, [engine.graphs])


def offered(bases: Iterable[Base], refusals: Refusals) -> dict[Pair, list[Combination]]:
    """Each pair that some base may take, with the least that each of those must be given."""
    offers = defaultdict(list)
    for base in bases:
        refused, own = refusals.get(base.id, ()), base.own
        seen: set[Pair] = set()
        for count in range(3):
            for added in itertools.combinations(base.additions, count):
                if _may_have(added, refused):
                    for pair in sorted(_pairs(own, added) - seen):
                        offers[pair].append(Combination(base, added))
                        seen.add(pair)
    return dict(offers)


def combinations(
    rng: Random,
    bases: Sequence[Base],
    ran: Collection[Pair],
    refusals: Refusals,
    most: int = _MOST_ADDED,
) -> Iterator[Combination]:
    """Endless. Each pair that has not run is aimed at once, and then all are, again and again."""
    offers = offered(bases, refusals)
    left = set(offers) - set(ran)
    while offers:
        for aim in rng.sample(sorted(left), len(left)):
            if aim in left:
                starts = (rng.choice(offers[aim]) for _ in range(8))
                tries = [_filled(rng, each, left, refusals, most) for each in starts]
                best = max(tries, key=lambda each: len(left & each.pairs))
                left -= best.pairs | {aim}
                yield best
        left = set(offers)


def _filled(
    rng: Random, least: Combination, left: set[Pair], refusals: Refusals, most: int
) -> Combination:
    """With a graph mode, and whatever else brings the most of the pairs that are left."""
    (base, added), own = least, least.base.own
    refused = refusals.get(base.id, ())
    while len(added) < most:
        has_graphs = any(name in GRAPHS for name in added)
        names = rng.sample(base.additions, len(base.additions))
        wider = [(*added, n) for n in names if has_graphs or n in GRAPHS]
        gains = {w: len(left & _pairs(own, w)) for w in wider if _may_have(w, refused)}
        if not gains or (has_graphs and max(gains.values()) <= len(left & _pairs(own, added))):
            break
        added = max(gains, key=gains.__getitem__)
    return Combination(base, added)


def _kind(name: str) -> str:
    return "graphs" if name in GRAPHS else FEATURES[name].kind


def _may_have(added: Sequence[str], refused: Iterable[frozenset[str]]) -> bool:
    one_of_a_kind = len(set(map(_kind, added))) == len(added)
    return one_of_a_kind and not any(each <= set(added) for each in refused)


def _pairs(own: dict[str, str], added: Iterable[str]) -> set[Pair]:
    names = sorted((own | {_kind(name): name for name in added}).values())
    return set(itertools.combinations(names, 2))
