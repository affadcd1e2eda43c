"""Which reruns a step gets. A healthy one takes two, and the rest only look for a cause."""

from collections.abc import Callable, Iterator, Sequence

from harness.engine.deep.forward import Capture
from harness.engine.deep.trials import Outcome, Trials, Way
from harness.engine.stage import Stage
from harness.engine.waiting import any_of
from harness.evidence import Inspection, Leak, Poison, Twin
from harness.graphs.changes import launch_changes
from harness.graphs.memory import BlockIndex, host_blocks
from harness.scenario import Query

_UNDER_A_GRAPH: tuple[Poison, ...] = ("padding rows", "unused cache", "the graph pool")
_EAGERLY: tuple[Poison, ...] = ("padding rows", "unused cache", "unwritten memory")


def rerun(stage: Stage, trials: Trials, queries: Sequence[Query], seen: Inspection) -> None:
    """Adds to `seen`. The graph goes first: an eager forward could repair what it reads."""
    forward, first = trials.forward, trials.first
    spoilt_rows = first.spoilt_rows
    if forward.graphs:
        changed = trials.run(forward.replay, _UNDER_A_GRAPH).rows != first.rows
        # Leftovers may have poisoned the step itself, and one NaN looks like another.
        spoilt_padding, *doubts = any_of(first.spoilt_padding_rows, spoilt_rows, changed)
        if spoilt_padding:
            # With zeros in all scratch memory, NaN is the step's own doing and not left to chance.
            seen.spoilt_padding_rows = int(trials.run(forward.replay).spoilt_padding_rows.sum())
        if any(doubts):
            seen.leaks += _leaks(trials, forward.replay, _UNDER_A_GRAPH, queries)
    poisoned = trials.run(forward.eager, _EAGERLY)
    if not any(any_of(spoilt_rows, poisoned.differences(first))):
        return
    eager = trials.run(forward.eager)
    leaked, differs = any_of(poisoned.row_differences(eager), eager.differences(first))
    if leaked:
        seen.leaks += _leaks(trials, forward.eager, _EAGERLY, queries)
    if forward.graphs and differs:
        seen.twin = _twin(stage, trials, eager, queries)


def _leaks(
    trials: Trials, way: Way, poisons: tuple[Poison, ...], queries: Sequence[Query]
) -> tuple[Leak, ...]:
    """Tries each poison by itself, and all together if none is enough."""
    clean = trials.run(way)
    outcomes: dict[tuple[Poison, ...], Outcome] = {(p,): trials.run(way, [p]) for p in poisons}
    if all(outcome.same_rows(clean) for outcome in outcomes.values()):
        outcomes = {poisons: trials.run(way, poisons)}
    repeatable = trials.repeatable(way, clean)
    return tuple(
        Leak(used, trials.worst_row(outcome, clean, queries), repeatable)
        for used, outcome in outcomes.items()
        if not outcome.same_rows(clean)
    )


def _twin(stage: Stage, trials: Trials, eager: Outcome, queries: Sequence[Query]) -> Twin:
    forward, first = trials.forward, trials.first
    seen = trials.worst_row(first, eager, queries), *trials.worst_slot(first, eager)
    scalars = stage.recorder.scalar_changes(forward.graphs[0])
    try:
        fresh, again = forward.capture(), forward.capture()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        return Twin(*seen, (f"it takes a path that cannot be captured ({cause})",), scalars)
    is_address = BlockIndex([*stage.allocator.blocks(), *host_blocks()]).holds
    were, are, confirmed = (
        [launch for graph in graphs for launch in graph.launches()]
        for graphs in (forward.graphs, fresh.graphs, again.graphs)
    )
    if changes := launch_changes(were, are, confirmed, is_address):
        return Twin(*seen, changes, scalars)
    # A backend may launch other kernels whenever it is captured, so graph is set against graph.
    afresh = trials.run(fresh.replay)
    if afresh.same(first) or not trials.repeatable(fresh.replay, afresh):
        return Twin(*seen, (), scalars)
    changes = tuple(dict.fromkeys(_hidden_scalars(trials, fresh, afresh, is_address)))
    return Twin(*seen, changes, scalars, stale=not changes)


def _hidden_scalars(
    trials: Trials, fresh: Capture, outcome: Outcome, is_address: Callable[[int], bool]
) -> Iterator[str]:
    """Bytes that differ are a scalar if the fresh graph computes something else with them."""
    for old, graph in zip(trials.forward.graphs, fresh.graphs, strict=True):
        for kernel in graph.adopt_arguments(old, is_address):
            before, outcome = outcome, trials.run(fresh.replay)
            if not outcome.same(before):
                yield f"a scalar of {kernel} has another value in the graph"
