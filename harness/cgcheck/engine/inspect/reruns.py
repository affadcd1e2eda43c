"""Which reruns a step gets. A healthy one takes two, and the rest only look for a cause.

A forward has collectives, so every branch here is taken on all ranks or on none.
"""

import functools

from cgcheck.core.evidence import Inspection, Leak, Poison
from cgcheck.engine.inspect.bits import compare_bits
from cgcheck.engine.inspect.contrast import blame_poisons
from cgcheck.engine.inspect.repeater import Outcome, Repeater, RunStep

_UNDER_A_GRAPH: tuple[Poison, ...] = ("padding rows", "unused cache", "the graph pool")
_EAGERLY: tuple[Poison, ...] = ("padding rows", "unused cache", "unwritten memory")


def rerun(repeater: Repeater, seen: Inspection) -> None:
    """Adds to `seen`. The graph goes first: an eager forward could repair what it reads."""
    if graphed := all(repeater.channel.gather("a graph", bool(repeater.forward.graphs))):
        _replay_again(repeater, seen)
    _run_eagerly(repeater, graphed, seen)
    seen.poisoned, seen.rerun_replayed = True, repeater.forward.eager_replayed


def _replay_again(repeater: Repeater, seen: Inspection) -> None:
    replay, first = repeater.forward.replay, repeater.first
    poisoned = repeater.run(replay, _UNDER_A_GRAPH)
    # Leftovers may have poisoned the step itself, and one NaN looks like another.
    flags = first.nonfinite_padding_rows, first.nonfinite_rows, poisoned.differences(first)
    in_padding, *doubts = repeater.any_of(*flags)
    if not (in_padding or any(doubts)):
        return
    # With zeros in all scratch memory, NaN is the step's own doing and not left to chance.
    clean = repeater.run(replay)
    seen.nonfinite_padding_rows = int(clean.nonfinite_padding_rows.sum()) if in_padding else 0
    if not repeater.same(poisoned, clean):
        _find_leaks(repeater, replay, _UNDER_A_GRAPH, clean, poisoned, seen)
    elif not repeater.same(clean, first):
        seen.repeatable = False


def _run_eagerly(repeater: Repeater, graphed: bool, seen: Inspection) -> None:
    forward, first = repeater.forward, repeater.first
    # If the forward objected to that, the other ranks would wait for it in a collective.
    if repeater.channel.on_any_rank("nothing but padding", forward.has_only_padding):
        seen.only_padding = True
        return
    poisoned, differs = repeater.try_eagerly(forward.has_padded_metadata, _EAGERLY), False
    if isinstance(poisoned, str):
        seen.eager_exception = poisoned
        return
    if any(repeater.any_of(first.nonfinite_rows, poisoned.differences(first))):
        eager = repeater.run(forward.eager)
        leaked, differs, *has_nan = _compare(repeater, poisoned, eager)
        if any(has_nan):
            # Each run leaves its NaN in the memory that it frees, where the next would find it.
            repeater.fills_spare_memory = True
            poisoned, eager = repeater.run(forward.eager, _EAGERLY), repeater.run(forward.eager)
            leaked, differs, *_ = _compare(repeater, poisoned, eager)
        if leaked:
            _find_leaks(repeater, forward.eager, _EAGERLY, eager, poisoned, seen)
        elif differs and not graphed:
            seen.repeatable = repeater.repeatable(forward.eager, eager)
    if graphed and differs:
        seen.eager_rerun = compare_bits(repeater, eager, seen)
        seen.wrong_graphs = _wrong_graphs(repeater, eager, seen)
    else:
        seen.bits_compared = graphed


def _compare(repeater: Repeater, poisoned: Outcome, eager: Outcome) -> list[bool]:
    """Whether the poisons matter, whether `eager` differs from the step, and which has NaN."""
    differences = poisoned.differences(eager), eager.differences(repeater.first)
    return repeater.any_of(*differences, poisoned.nonfinite_rows, eager.nonfinite_rows)


def _find_leaks(
    repeater: Repeater,
    run_step: RunStep,
    poisons: tuple[Poison, ...],
    clean: Outcome,
    poisoned: Outcome,
    seen: Inspection,
) -> None:
    """Finds out why `poisoned` differs from `clean`: by chance, or by which of the poisons."""
    run, channel = functools.partial(repeater.run, run_step), repeater.channel
    found, suspects = blame_poisons(run, poisons, (clean, poisoned), Outcome.differences, channel)
    seen.repeatable &= found.repeatable
    seen.poison_undecided |= found.undecided
    for used, outcome, rows in suspects:
        worst = channel.gather("a leak's rows", repeater.worst_row(outcome, clean))
        suspect = functools.partial(run, used)
        culprits = repeater.culprits(suspect, run, clean) if found.repeatable else ()
        if not culprits or channel.rank.number in culprits:
            row, slot = max(worst, key=lambda row: row.error), repeater.worst_slot(outcome, clean)
            requests = () if rows is None else repeater.requests_with(rows)
            seen.leaks += (Leak(used, row, rows is not None, *slot, requests),)


def _wrong_graphs(repeater: Repeater, eager: Outcome, seen: Inspection) -> tuple[int, ...]:
    """A custom all-reduce reads the buffers of its peers' graphs, so all must replay or none."""
    forward = repeater.forward
    if not (seen.repeatable and forward.mixes_with_eager_ranks):
        return ()
    replay, eagerly = (
        functools.partial(repeater.run, how) for how in (forward.replay, forward.eager)
    )
    return repeater.culprits(replay, eagerly, eager)
