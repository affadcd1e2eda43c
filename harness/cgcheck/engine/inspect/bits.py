"""Finds out why a graph gives other bits than an eager forward on the same metadata.

A forward has collectives, so every branch here is taken on all ranks or on none.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cgcheck.core.evidence import EagerRerun, Inspection, LaunchChange
from cgcheck.core.secrets import message_of
from cgcheck.engine.inspect.contrast import contrast
from cgcheck.engine.inspect.forward import FreshCapture
from cgcheck.engine.inspect.repeater import Outcome, Repeater
from cgcheck.graphs.changes import launch_changes
from cgcheck.graphs.memory import BlockIndex, host_blocks


class _Afresh(NamedTuple):
    """How the graph differs from a fresh capture of its step."""

    changes: tuple[LaunchChange, ...] = ()
    compared: bool = False
    """Both have the same launches on every rank, and chance has not kept their bits apart."""
    stale: bool = False
    capture_error: str = ""


def compare_bits(repeater: Repeater, eager: Outcome, seen: Inspection) -> EagerRerun:
    """`eager` differs from the graph's outcome."""
    first, forward = repeater.first, repeater.forward
    worst = repeater.worst_row(first, eager), *repeater.worst_slot(first, eager)
    scalars = repeater.recorder.scalar_changes(forward.graphs[0])
    last = live = _against_a_fresh_capture(repeater, seen)
    if repeater.channel.on_any_rank("other launches", live.changes):
        last = _with_the_captured_bounds(repeater, live, seen)
    seen.bits_compared = last.compared
    # An integer may only say how a kernel splits its work. These others are arithmetic.
    frozen = (change for change in last.changes if change.kind in ("float", "hidden scalar"))
    certain = tuple(frozen) if seen.repeatable else ()
    return EagerRerun(*worst, live.changes, scalars, last.stale, live.capture_error, certain)


def _with_the_captured_bounds(repeater: Repeater, live: _Afresh, seen: Inspection) -> _Afresh:
    """Kernels split their work by `max_seq_len` and the like, which a capture sets to the most.

    With those bounds, a forward has the graph's launches, and must have its bits.
    """
    with repeater.forward.captured_bounds() as raised:
        if not repeater.channel.on_any_rank("bounds", raised):
            return live
        if isinstance(eager := repeater.try_eagerly(may_object=True), str):
            seen.bounds_exception = eager
            return _Afresh()
        if repeater.same(eager, repeater.first):
            return _Afresh(compared=True)
        return _against_a_fresh_capture(repeater, seen)


def _against_a_fresh_capture(repeater: Repeater, seen: Inspection) -> _Afresh:
    forward, first, on_any_rank = repeater.forward, repeater.first, repeater.channel.on_any_rank
    if on_any_rank("a wait", waits := forward.waits_for_the_gpu()):
        return _Afresh((LaunchChange("wait"),) if waits else ())
    captures, cause = [], ""
    for _ in range(2):
        try:
            captures.append(forward.capture())
        except RuntimeError as error:
            # The end of a capture fails too, and says only that something else has.
            cause = (
                message_of(error.__context__ or error).strip().partition("\n")[0]
                or type(error).__name__
            )
        if on_any_rank("a capture", cause):
            return _Afresh(capture_error=cause)
    fresh, again = captures
    heap, stack = host_blocks("heap"), host_blocks("stack")
    is_address = BlockIndex([*repeater.recorder.allocator.blocks(), *heap, *stack]).holds
    were, are, confirmed = (
        [launch for graph in graphs for launch in graph.launches()]
        for graphs in (forward.graphs, fresh.graphs, again.graphs)
    )
    changes = launch_changes(were, are, confirmed, is_address, stack)
    if on_any_rank("launches", changes):
        return _Afresh(changes)
    # A backend may launch other kernels whenever it is captured, so graph is set against graph.
    afresh = repeater.run(fresh.replay)
    if repeater.same(afresh, first):
        return _Afresh(compared=True)
    seen.repeatable = seen.repeatable and repeater.repeatable(fresh.replay, afresh)
    if not seen.repeatable:
        old, new = (functools.partial(repeater.run, way) for way in (forward.replay, fresh.replay))
        found = contrast((old, new), (first, afresh), Outcome.differences, repeater.channel)
        return _Afresh(compared=not found.differs)
    changes = tuple(dict.fromkeys(_hidden_scalars(repeater, fresh, afresh, is_address)))
    compared = not on_any_rank("scalars", changes)
    return _Afresh(changes, compared, stale=compared and bool(afresh.differences(first).any()))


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
