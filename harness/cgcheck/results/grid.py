"""The grid of a backend: each mode, over each kind of batch, padded and unpadded."""

from collections import Counter, defaultdict
from typing import NamedTuple

from cgcheck.core.spec import MODES, GraphSupport, Mode, most_support
from cgcheck.core.step import BatchKind
from cgcheck.results.run import Run, Verdict

_DUE: tuple[BatchKind, ...] = ("decode", "mixed")
_LEAST_SUPPORT: dict[BatchKind, GraphSupport] = {
    "decode": "UNIFORM_SINGLE_TOKEN_DECODE",
    "speculative": "UNIFORM_BATCH",
    "mixed": "ALWAYS",
    "prefill": "ALWAYS",
}


class Place(NamedTuple):
    mode: Mode
    batch: BatchKind
    padded: bool

    @property
    def text(self) -> str:
        return f"{self.mode}/{self.batch}/{'padded' if self.padded else 'unpadded'}"


class Grid(NamedTuple):
    support: GraphSupport
    verdicts: dict[Place, Counter[Verdict]]

    def allows(self, place: Place) -> bool:
        """An eager step is never padded."""
        if place.mode != "full":
            return place.mode == "piecewise" or not place.padded
        return most_support(self.support, _LEAST_SUPPORT[place.batch]) == self.support

    @property
    def empty(self) -> list[Place]:
        """Those that must have a case, and have none."""
        due = (Place(m, batch, padded) for m in MODES for batch in _DUE for padded in (False, True))
        return [place for place in due if self.allows(place) and place not in self.verdicts]


def grids(run: Run) -> dict[str, Grid]:
    """By backend. Its started engines have the last word on the graph support that it claims."""
    verdicts: dict[str, defaultdict[Place, Counter[Verdict]]] = {}
    alike = run.tally("backend", "verdict", "mode", "batch", "padded")
    for (backend, verdict, *last_step), count in alike.items():
        own = verdicts.setdefault(backend.strip().upper(), defaultdict(Counter))
        for place in _places(*last_step) if verdict != "unsupported" else ():
            own[place][verdict] += count
    claims: defaultdict[str, list[GraphSupport]] = defaultdict(list)
    for engine in run.engines:
        claims[engine.backend].append(engine.graph_support)
    declared = {name.strip().upper(): levels for name, levels in run.declared.items()}
    return {
        name: Grid(most_support(*(claims[name] or declared.get(name, ["ALWAYS"]))), dict(own))
        for name, own in sorted(verdicts.items())
    }


def _places(mode: Mode, batch: BatchKind, padded: bool | None) -> list[Place]:
    """A pass has run in its mode. A case that has stopped early counts for either padding."""
    either = [False] if mode == "eager" else [False, True]
    return [Place(mode, batch, each) for each in (either if padded is None else [padded])]
