"""Which reruns a step gets. A healthy one takes two, and the rest only look for a cause.

A forward has collectives, so every branch here is taken on all ranks or on none.
"""

import functools
from collections.abc import Callable, Iterator

from harness.core.errors import BrokenRun
from harness.core.evidence import EagerRerun, Inspection, LaunchChange, Leak, Poison
from harness.engine.inspect.forward import FreshCapture
from harness.engine.inspect.repeater import Outcome, Repeater, RunStep
from harness.graphs.changes import launch_changes
from harness.graphs.memory import BlockIndex, host_blocks

_UNDER_A_GRAPH: tuple[Poison, ...] = ("padding rows", "unused cache", "the graph pool")
_EAGERLY: tuple[Poison, ...] = ("padding rows", "unused cache", "unwritten memory")
_OBJECTIONS = (ValueError, AssertionError, RuntimeError)
"""Their subclasses are for faults of the GPU, a lack of memory and failed compilations."""


def rerun(repeater: Repeater, seen: Inspection) -> None:
    """Adds to `seen`. The graph goes first: an eager forward could repair what it reads."""
    if graphed := all(repeater.channel.gather("a graph", bool(repeater.forward.graphs))):
        _replay_again(repeater, seen)
    _run_eagerly(repeater, graphed, seen)
    seen.poisoned, seen.rerun_replayed = True, repeater.forward.eager_replayed


def _replay_again(repeater: Repeater, seen: Inspection) -> None:
    replay, first = repeater.forward.replay, repeater.first
    changed = repeater.run(replay, _UNDER_A_GRAPH).differences(first)
    # Leftovers may have poisoned the step itself, and one NaN looks like another.
    flags = first.nonfinite_padding_rows, first.nonfinite_rows, changed
    in_padding, *doubts = repeater.any_of(*flags)
    if in_padding:
        # With zeros in all scratch memory, NaN is the step's own doing and not left to chance.
        seen.nonfinite_padding_rows = int(repeater.run(replay).nonfinite_padding_rows.sum())
    if any(doubts):
        _find_leaks(repeater, replay, _UNDER_A_GRAPH, seen)


def _run_eagerly(repeater: Repeater, graphed: bool, seen: Inspection) -> None:
    forward, first = repeater.forward, repeater.first
    # If the forward objected to that, the other ranks would wait for it in a collective.
    if repeater.channel.on_any_rank("nothing but padding", forward.has_only_padding):
        seen.padding_refused = True
        return
    try:
        poisoned, differs = repeater.run(forward.eager, _EAGERLY), False
    except _OBJECTIONS as error:
        # A server only replays such a step, so the forward's own checks may well object to it.
        if not forward.has_padded_metadata or type(error) not in _OBJECTIONS:
            raise
        seen.padding_refused = True
    if len(set(repeater.channel.gather("a refusal", seen.padding_refused))) > 1:
        raise BrokenRun("only some ranks refuse an eager forward on their padded metadata")
    if seen.padding_refused:
        return
    if any(repeater.any_of(first.nonfinite_rows, poisoned.differences(first))):
        eager = repeater.run(forward.eager)
        leaked, differs = repeater.any_of(poisoned.differences(eager), eager.differences(first))
        if leaked or (differs and not graphed):
            _find_leaks(repeater, forward.eager, _EAGERLY, seen)
    if graphed and differs:
        seen.eager_rerun = _eager_rerun(repeater, eager, seen)
        seen.wrong_graphs = _wrong_graphs(repeater, eager, seen)
    else:
        seen.bits_compared = graphed


def _find_leaks(
    repeater: Repeater, run_step: RunStep, poisons: tuple[Poison, ...], seen: Inspection
) -> None:
    """Tries each poison by itself, and all together if none is enough."""
    clean = repeater.run(run_step)
    outcomes: dict[tuple[Poison, ...], Outcome] = {
        (p,): repeater.run(run_step, [p]) for p in poisons
    }
    if all(repeater.same(outcome, clean) for outcome in outcomes.values()):
        outcomes = {poisons: repeater.run(run_step, poisons)}
    changed = {used: each for used, each in outcomes.items() if not repeater.same(each, clean)}
    repeatable = repeater.repeatable(run_step, clean)
    # Other bits may be a rare chance that the poison had no part in, so they have to recur.
    for used, outcome in list(changed.items())[:1]:
        repeatable = repeatable and repeater.repeatable(run_step, outcome, used)
    # Or that chance has met the step itself.
    again = run_step == repeater.forward.replay
    by_chance = again and not changed and not repeater.same(clean, repeater.first)
    seen.repeatable &= repeatable and not by_chance
    for used, outcome in changed.items():
        rows = repeater.channel.gather("a leak's rows", repeater.worst_row(outcome, clean))
        poisoned, plain = (functools.partial(repeater.run, run_step, p) for p in (used, ()))
        culprits = repeater.culprits(poisoned, plain, clean) if repeatable else ()
        if not culprits or repeater.channel.rank.number in culprits:
            worst = max(rows, key=lambda row: row.error)
            seen.leaks += (Leak(used, worst, repeatable, *repeater.worst_slot(outcome, clean)),)


def _eager_rerun(repeater: Repeater, eager: Outcome, seen: Inspection) -> EagerRerun:
    forward, first, on_any_rank = repeater.forward, repeater.first, repeater.channel.on_any_rank
    worst = repeater.worst_row(first, eager), *repeater.worst_slot(first, eager)
    scalars = repeater.recorder.scalar_changes(forward.graphs[0])
    if on_any_rank("a wait", waits := forward.waits_for_the_gpu()):
        return EagerRerun(*worst, (LaunchChange("missing", "a wait for the GPU"),) * waits, scalars)
    captures, cause = [], ""
    for _ in range(2):
        try:
            captures.append(forward.capture())
        except RuntimeError as error:
            # The end of a capture fails too, and says only that something else has.
            cause = str(error.__context__ or error).strip().partition("\n")[0] or repr(error)
        if on_any_rank("a capture", cause):
            return EagerRerun(*worst, (), scalars, capture_error=cause)
    fresh, again = captures
    is_address = BlockIndex([*repeater.recorder.allocator.blocks(), *host_blocks()]).holds
    were, are, confirmed = (
        [launch for graph in graphs for launch in graph.launches()]
        for graphs in (forward.graphs, fresh.graphs, again.graphs)
    )
    if on_any_rank("launches", changes := launch_changes(were, are, confirmed, is_address)):
        return EagerRerun(*worst, changes, scalars)
    # A backend may launch other kernels whenever it is captured, so graph is set against graph.
    afresh = repeater.run(fresh.replay)
    same = repeater.same(afresh, first)
    if same or not (seen.repeatable and repeater.repeatable(fresh.replay, afresh)):
        seen.bits_compared, seen.repeatable = same, seen.repeatable and same
        return EagerRerun(*worst, (), scalars)
    changes = tuple(dict.fromkeys(_hidden_scalars(repeater, fresh, afresh, is_address)))
    seen.bits_compared = not on_any_rank("scalars", changes)
    stale = seen.bits_compared and bool(afresh.differences(first).any())
    return EagerRerun(*worst, changes, scalars, stale=stale)


def _hidden_scalars(
    repeater: Repeater, fresh: FreshCapture, outcome: Outcome, is_address: Callable[[int], bool]
) -> Iterator[LaunchChange]:
    """Bytes that differ are a scalar if the fresh graph computes something else with them."""
    channel, pairs = repeater.channel, zip(repeater.forward.graphs, fresh.graphs, strict=True)
    kernels = (name for old, graph in pairs for name in graph.adopt_arguments(old, is_address))
    for rank in range(channel.rank.count):
        own = kernels if rank == channel.rank.number else iter(())
        while channel.on_any_rank("a kernel", kernel := next(own, "")):
            before, outcome = outcome, repeater.run(fresh.replay)
            if not repeater.same(outcome, before) and kernel:
                yield LaunchChange("hidden scalar", kernel)


def _wrong_graphs(repeater: Repeater, eager: Outcome, seen: Inspection) -> tuple[int, ...]:
    """A custom all-reduce reads the buffers of its peers' graphs, so all must replay or none."""
    forward = repeater.forward
    if not (seen.repeatable and forward.mixes_with_eager_ranks):
        return ()
    replay, eagerly = (
        functools.partial(repeater.run, how) for how in (forward.replay, forward.eager)
    )
    return repeater.culprits(replay, eagerly, eager)
