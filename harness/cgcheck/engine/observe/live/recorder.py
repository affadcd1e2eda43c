"""Follows a live worker's captures and steps, and tells a watcher."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy
from msgspec.structs import replace

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import RUNNER, TensorField
from cgcheck.core.live import LiveBatch, LiveFacts, Watcher
from cgcheck.core.step import Role
from cgcheck.engine.observe.live.captures import Capture
from cgcheck.engine.observe.live.rows import RowSums
from cgcheck.engine.observe.observer import Observer, Pass, drafter_inputs, drafter_roots
from cgcheck.engine.observe.snapshot import Snapshot
from cgcheck.engine.source_line import culprit
from cgcheck.graphs import Block
from cgcheck.graphs.memory import Allocator


class LiveRecorder(Observer):
    """The observer of a live worker, which must cost a step no more than microseconds."""

    def __init__(self, watcher: Watcher, allocator: Allocator, pinned: bool) -> None:
        super().__init__(allocator)
        self._watcher, self._rows = watcher, RowSums(pinned)
        self.off = False
        self.runner: Any = None
        self.facts: LiveFacts | None = None
        """Once the graphs are captured."""
        self.serves = False
        """Until then only addresses are checked, as a stale one can crash the warm-up."""
        self._captures: WeakKeyDictionary[Any, Capture] = WeakKeyDictionary()
        self._capturing: tuple[Capture, Snapshot, list[Block]] | None = None
        self._checked: Capture | None = None
        self.batch: LiveBatch | None = None
        self._untold = self._looks_away = False
        self.in_own_capture = self._builds = False
        """The model or its drafter is being captured. Any other graph is someone else's."""
        self._sites: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        """Where each of those others was captured."""
        self._looking = threading.Lock()
        self._worker = self.steps = 0

    def guarded(self, hook: Callable[..., object]) -> Callable[..., object]:
        """The server goes on, whatever goes wrong here."""

        def call(*args: Any) -> None:
            if self.off or (self._looks_away and threading.get_ident() == self._worker):
                return
            try:
                hook(*args)
            except Exception as error:
                self.turn_off(error)

        return call

    def turn_off(self, error: Exception) -> None:
        self.off = True
        self._let_go()
        place = traceback.extract_tb(error.__traceback__)[-1].name
        ours = isinstance(error, BrokenRun)
        self._watcher.turned_off(str(error) if ours else f"{error!r} in {place}")

    @contextlib.contextmanager
    def looking_away(self) -> Iterator[None]:
        """What the worker runs meanwhile is a rerun, and no step."""
        self._looks_away, self._worker = True, threading.get_ident()
        try:
            yield
        finally:
            self._looks_away = False

    @property
    def other_graphs(self) -> tuple[str, ...]:
        return tuple(sorted(set(self._sites.values())))

    def captured_all(self, facts: LiveFacts) -> None:
        self._let_go()
        self.facts = facts
        self.look_for_frees()
        self._watcher.started(facts)

    def dispatched(self, role: Role, manager: Any, descriptor: Any) -> None:
        super().dispatched(role, manager, descriptor)
        self._checked = None
        if role == "target":
            self.batch = None

    def batch_prepared(self, states: Any, batch: Any) -> None:
        descriptor, self._builds = self.current.descriptor, True
        if not self.facts or self.batch or self.role != "target" or not descriptor:
            return
        real = batch.req_ids[0] in states.req_id_to_index
        slots = batch.idx_mapping_np[: None if real else 0]
        starts = states.num_computed_tokens_np[slots]
        prompting = starts < (prompt_lengths := states.prefill_len.np[slots])
        self._untold = real and self.serves
        self.steps += self._untold
        self.batch = LiveBatch(
            self.steps,
            batch.req_ids if real else (),
            starts,
            batch.num_scheduled_tokens[: len(slots)],
            prompting,
            int(numpy.count_nonzero(prompting)),
            batch.num_tokens,
            self.current.mode,
            descriptor.num_reqs or len(slots),
            descriptor.num_tokens,
            prompt_lengths,
        )

    def metadata_built(self, inputs: object, groups: Any, by_layer: dict[str, Any]) -> None:
        super().metadata_built(inputs, groups, by_layer)
        self._capturing = self._checked = None
        self._builds = False

    def graph_captured(self, graph: Any) -> None:
        if self._builds or not self.in_own_capture:
            self._sites[graph] = culprit(traceback.extract_stack()).partition(", in ")[0]
            self._captures[graph] = Capture({})
            self._captures[graph].add(graph.launches(), {}, self.allocator.blocks())
            if self.serves and self.facts:
                self.facts = replace(self.facts, other_graphs=self.other_graphs)
                self._watcher.started(self.facts)
            return
        if not self._capturing:
            snapshot = self._with_the_drafter().snapshot()
            self._capturing = Capture(snapshot), snapshot, self.allocator.blocks()
        capture, snapshot, blocks = self._capturing
        capture.add(graph.launches(), snapshot, blocks)
        self._captures[graph] = capture

    def graph_replayed(self, graph: Any) -> None:
        capture = self._captures.get(graph)
        if capture is self._checked or not (capture and self.batch and self.facts):
            return
        fields: tuple[TensorField, ...] = ()
        freed = capture.newly_freed()
        if (site := self._sites.get(graph)) is None:
            self._checked, fields = capture, capture.changed_fields(self._with_the_drafter())
            self.current.replayed = [graph]
        else:
            where = f"in the graph captured at {site or 'an unknown line'}"
            freed = tuple(replace(each, held_by=f"{each.held_by}, {where},") for each in freed)
        if fields or freed:
            evidence = self.batch.evidence(self.role, self.facts.rank)
            self._watcher.compared(self.batch, replace(evidence, fields=fields, freed=freed))

    def step_launched(self) -> None:
        if self._untold and self.batch:
            self._watcher.stepped(self.batch, replayed=self._checked is not None)
        self._untold = False

    def sampling(self, hidden_states: Any, batch: Any) -> None:
        if self.serves and self.batch and self.batch.names:
            indices = batch.logits_indices
            every = indices.shape[0] == batch.num_tokens
            rows = hidden_states[: batch.num_tokens] if every else hidden_states[indices]
            self._rows.add(self.batch, rows)

    def pooling(self, state: Any) -> None:
        rows = getattr(state, "hidden_states", None)  # Earlier pipeline stages have none.
        if self.serves and self.batch and self.batch.names and rows is not None:
            self._rows.add(self.batch, rows[: self.batch.tokens])

    def look_at_rows(self) -> None:
        for batch in self._rows.not_finite():
            self._watcher.not_finite(batch)

    def cache_emptied(self) -> None:
        if self.facts:
            self.look_for_frees()

    def look_for_frees(self) -> None:
        with self._looking:
            blocks = set(self.allocator.blocks())
            for capture in set(self._captures.values()):
                capture.look_for_frees(blocks)

    def _with_the_drafter(self) -> Pass:
        """A drafter whose graph builds its own metadata has only its inputs and its own tensors."""
        if self.role != "target" and not self.current.roots:
            self.current.roots = {RUNNER: drafter_inputs(self.runner)}
        if self.runner and self.runner.speculator and self.current.roots:
            self.current.roots = {**self.current.roots, **drafter_roots(self.runner.speculator)}
        return self.current

    def _let_go(self) -> None:
        """Holding a tensor would keep its memory, and could hide a fault."""
        self._capturing, self.current, self.passes = None, Pass(), {}
