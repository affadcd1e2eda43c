"""Which of a deployment's graphs its traffic has replayed."""

import itertools
from collections.abc import Iterator, Sequence

from cgcheck.core.live import Graph
from cgcheck.core.text import abridged, counted
from cgcheck.session.live.progress import Report


def describe_coverage(reports: Sequence[Report]) -> Iterator[str]:
    """A line for each kind of graph. It counts as replayed if any worker has replayed it."""
    graphs = sorted({graph for report in reports for graph in report.facts.serving.graphs})
    replayed = {each for report in reports for each in report.replayed}
    for name, alike in itertools.groupby(graphs, _name):
        own = list(alike)
        missed = [g for g in own if (g, True) not in replayed and (g, False) not in replayed]
        line = f"{name}: {len(own) - len(missed):,} of {len(own):,} replayed"
        parts = {"not": missed}
        if not own[0].of_drafter:
            sizes = zip(own, [0, *map(_size, own)], strict=False)
            paddable = [graph for graph, smaller in sizes if _size(graph) - smaller > 1]
            parts["only unpadded"] = [g for g in paddable if (g, True) not in replayed]
            parts["only padded"] = [g for g in own if (g, False) not in replayed]
        gaps = {
            how: [g for g in some if how == "not" or g not in missed] for how, some in parts.items()
        }
        said = [f"{how} {_listed(some)}" for how, some in gaps.items() if some]
        both = "" if own[0].of_drafter or said else ", padded and unpadded"
        yield f"{'; '.join([line + both, *said])}."


def _name(graph: Graph) -> str:
    kind = f" for decodes of {counted(graph.query, 'token')}" if graph.query else ""
    adapters = f" with {counted(graph.adapters, 'adapter')}" if graph.adapters else ""
    owner = "The drafter's " if graph.of_drafter else ""
    return f"{owner}{graph.mode.upper()} graphs{kind}{adapters}"


def _size(graph: Graph) -> int:
    return graph.requests if graph.query else graph.tokens


def _listed(graphs: Sequence[Graph]) -> str:
    sizes = abridged(", ".join(str(_size(graph)) for graph in graphs), 80)
    unit = "request" if graphs[0].query else "token"
    return f"at {sizes} {unit}{'' if sizes == '1' else 's'}"
