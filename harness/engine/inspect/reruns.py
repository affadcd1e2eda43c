"""Which reruns a step gets. A healthy one takes two, and the rest only look for a cause."""

from collections.abc import Callable, Iterator

from harness.core.evidence import EagerRerun, Inspection, LaunchChange, Leak, Poison
from harness.engine.inspect.forward import FreshCapture
from harness.engine.inspect.repeater import Outcome, Repeater, RunStep
from harness.engine.tensors import any_of
from harness.graphs.changes import launch_changes
from harness.graphs.memory import BlockIndex, host_blocks

_UNDER_A_GRAPH: tuple[Poison, ...] = ("padding rows", "unused cache", "the graph pool")
_EAGERLY: tuple[Poison, ...] = ("padding rows", "unused cache", "unwritten memory")


def rerun(repeater: Repeater, seen: Inspection) -> None:
    """Adds to `seen`. The graph goes first: an eager forward could repair what it reads."""
    if repeater.forward.graphs:
        _replay_again(repeater, seen)
    _run_eagerly(repeater, seen)
    seen.poisoned, seen.rerun_replayed = True, repeater.forward.eager_replayed


def _replay_again(repeater: Repeater, seen: Inspection) -> None:
    replay, first = repeater.forward.replay, repeater.first
    changed = repeater.run(replay, _UNDER_A_GRAPH).differences(first)
    # Leftovers may have poisoned the step itself, and one NaN looks like another.
    in_padding, *doubts = any_of(first.nonfinite_padding_rows, first.nonfinite_rows, changed)
    if in_padding:
        # With zeros in all scratch memory, NaN is the step's own doing and not left to chance.
        seen.nonfinite_padding_rows = int(repeater.run(replay).nonfinite_padding_rows.sum())
    if any(doubts):
        _find_leaks(repeater, replay, _UNDER_A_GRAPH, seen)


def _run_eagerly(repeater: Repeater, seen: Inspection) -> None:
    forward, first = repeater.forward, repeater.first
    try:
        poisoned, differs = repeater.run(forward.eager, _EAGERLY), False
    except (ValueError, AssertionError):
        # A server only replays such a step, so the forward's own checks may well object to it.
        if not forward.has_padded_metadata:
            raise
        seen.padding_refused = True
        return
    if any(any_of(first.nonfinite_rows, poisoned.differences(first))):
        eager = repeater.run(forward.eager)
        leaked, differs = any_of(poisoned.differences(eager), eager.differences(first))
        if leaked or (differs and not forward.graphs):
            _find_leaks(repeater, forward.eager, _EAGERLY, seen)
    if forward.graphs and differs:
        seen.eager_rerun = _eager_rerun(repeater, eager, seen)
    else:
        seen.bits_compared = bool(forward.graphs)


def _find_leaks(
    repeater: Repeater, run_step: RunStep, poisons: tuple[Poison, ...], seen: Inspection
) -> None:
    """Tries each poison by itself, and all together if none is enough."""
    clean = repeater.run(run_step)
    outcomes: dict[tuple[Poison, ...], Outcome] = {
        (p,): repeater.run(run_step, [p]) for p in poisons
    }
    if all(outcome.same(clean) for outcome in outcomes.values()):
        outcomes = {poisons: repeater.run(run_step, poisons)}
    changed = {used: outcome for used, outcome in outcomes.items() if not outcome.same(clean)}
    repeatable = repeater.repeatable(run_step, clean)
    # Other bits may be a rare chance that the poison had no part in, so they have to recur.
    for used, outcome in list(changed.items())[:1]:
        repeatable = repeatable and repeater.repeatable(run_step, outcome, used)
    # Or that chance has met the step itself.
    again = run_step == repeater.forward.replay
    seen.repeatable &= repeatable and not (again and not changed and not clean.same(repeater.first))
    seen.leaks += tuple(
        Leak(
            used,
            repeater.worst_row(outcome, clean),
            repeatable,
            *repeater.worst_slot(outcome, clean),
        )
        for used, outcome in changed.items()
    )


def _eager_rerun(repeater: Repeater, eager: Outcome, seen: Inspection) -> EagerRerun:
    forward, first = repeater.forward, repeater.first
    worst = repeater.worst_row(first, eager), *repeater.worst_slot(first, eager)
    scalars = repeater.recorder.scalar_changes(forward.graphs[0])
    if forward.waits_for_the_gpu():
        return EagerRerun(*worst, (LaunchChange("missing", "a wait for the GPU"),), scalars)
    try:
        fresh, again = forward.capture(), forward.capture()
    except RuntimeError as error:
        # The end of a capture fails too, and says only that something else has.
        cause = str(error.__context__ or error).strip().partition("\n")[0]
        return EagerRerun(*worst, (), scalars, capture_error=cause)
    is_address = BlockIndex([*repeater.recorder.allocator.blocks(), *host_blocks()]).holds
    were, are, confirmed = (
        [launch for graph in graphs for launch in graph.launches()]
        for graphs in (forward.graphs, fresh.graphs, again.graphs)
    )
    if changes := launch_changes(were, are, confirmed, is_address):
        return EagerRerun(*worst, changes, scalars)
    # A backend may launch other kernels whenever it is captured, so graph is set against graph.
    afresh = repeater.run(fresh.replay)
    same = afresh.same(first)
    if same or not (seen.repeatable and repeater.repeatable(fresh.replay, afresh)):
        seen.bits_compared, seen.repeatable = same, seen.repeatable and same
        return EagerRerun(*worst, (), scalars)
    changes = tuple(dict.fromkeys(_hidden_scalars(repeater, fresh, afresh, is_address)))
    seen.bits_compared = not changes
    return EagerRerun(*worst, changes, scalars, stale=not changes)


def _hidden_scalars(
    repeater: Repeater, fresh: FreshCapture, outcome: Outcome, is_address: Callable[[int], bool]
) -> Iterator[LaunchChange]:
    """Bytes that differ are a scalar if the fresh graph computes something else with them."""
    for old, graph in zip(repeater.forward.graphs, fresh.graphs, strict=True):
        for kernel in graph.adopt_arguments(old, is_address):
            before, outcome = outcome, repeater.run(fresh.replay)
            if not outcome.same(before):
                yield LaunchChange("hidden scalar", kernel)
