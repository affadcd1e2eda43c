"""Follows a live worker's captures and steps, and tells a watcher."""

import threading
import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy
from msgspec.structs import replace

from cgcheck.core.live import LiveBatch, LiveFacts, Watcher
from cgcheck.core.step import Role
from cgcheck.engine.observe.live.captures import Capture
from cgcheck.engine.observe.live.rows import RowSums
from cgcheck.engine.observe.observer import Observer, Pass
from cgcheck.engine.observe.snapshot import Snapshot
from cgcheck.graphs import Block
from cgcheck.graphs.memory import Allocator


class LiveRecorder(Observer):
    """The observer of a live worker, which must cost a step no more than microseconds."""

    def __init__(self, watcher: Watcher, allocator: Allocator, pinned: bool) -> None:
        super().__init__(allocator)
        self._watcher, self._rows = watcher, RowSums(pinned)
        self.off = False
        self.facts: LiveFacts | None = None
        """Once the graphs are captured."""
        self.serves = False
        """Until then only addresses are checked, as a stale one can crash the warm-up."""
        self._captures: WeakKeyDictionary[Any, Capture] = WeakKeyDictionary()
        self._capturing: tuple[Capture, Snapshot, list[Block]] | None = None
        self._checked: Capture | None = None
        self._batch: LiveBatch | None = None
        self._untold = False
        self._looking = threading.Lock()
        self.steps = 0

    def guarded(self, hook: Callable[..., object]) -> Callable[..., object]:
        """The server goes on, whatever goes wrong here."""

        def call(*args: Any) -> None:
            if self.off:
                return
            try:
                hook(*args)
            except Exception as error:
                self.off = True
                self._let_go()
                place = traceback.extract_tb(error.__traceback__)[-1]
                self._watcher.turned_off(f"{error!r} in {place.name}")

        return call

    def captured_all(self, facts: LiveFacts) -> None:
        self._let_go()
        self.facts = facts
        self.look_for_frees()
        self._watcher.started(facts)

    def dispatched(self, role: Role, manager: Any, descriptor: Any) -> None:
        super().dispatched(role, manager, descriptor)
        self._checked = None
        if role == "target":
            self._batch = None

    def batch_prepared(self, states: Any, batch: Any) -> None:
        descriptor = self.current.descriptor
        if not self.facts or self._batch or self.role != "target" or not descriptor:
            return
        real = batch.req_ids[0] in states.req_id_to_index
        slots = batch.idx_mapping_np[: None if real else 0]
        starts = states.num_computed_tokens_np[slots]
        prompting = starts < states.prefill_len.np[slots]
        self._untold = real and self.serves
        self.steps += self._untold
        self._batch = LiveBatch(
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
        )

    def metadata_built(self, inputs: object, groups: Any, by_layer: dict[str, Any]) -> None:
        super().metadata_built(inputs, groups, by_layer)
        self._capturing = self._checked = None

    def graph_captured(self, graph: Any) -> None:
        if not self._capturing:
            snapshot = self.current.snapshot()
            self._capturing = Capture(snapshot), snapshot, self.allocator.blocks()
        capture, snapshot, blocks = self._capturing
        capture.add(graph.launches(), snapshot, blocks)
        self._captures[graph] = capture

    def graph_replayed(self, graph: Any) -> None:
        capture = self._captures.get(graph)
        if capture is self._checked or not (capture and self._batch and self.facts):
            return
        self._checked = capture
        fields, freed = capture.changed_fields(self.current), capture.newly_freed()
        if fields or freed:
            evidence = self._batch.evidence(self.role, self.facts.rank)
            self._watcher.compared(self._batch, replace(evidence, fields=fields, freed=freed))

    def step_launched(self) -> None:
        if self._untold and self._batch:
            self._watcher.stepped(self._batch, replayed=self._checked is not None)
        self._untold = False

    def sampling(self, hidden_states: Any, batch: Any) -> None:
        if self.serves and self._batch and self._batch.names:
            indices = batch.logits_indices
            every = indices.shape[0] == batch.num_tokens
            rows = hidden_states[: batch.num_tokens] if every else hidden_states[indices]
            self._rows.add(self._batch, rows)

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

    def _let_go(self) -> None:
        """Holding a tensor would keep its memory, and could hide a fault."""
        self._capturing, self.current, self.passes = None, Pass(), {}
