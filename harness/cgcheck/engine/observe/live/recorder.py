"""Follows a live worker's captures and steps, and tells a watcher."""

import threading
import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy
from msgspec.structs import replace

from cgcheck.core.evidence import RUNNER
from cgcheck.core.live import LiveBatch, LiveFacts, Watcher
from cgcheck.core.step import Role
from cgcheck.engine.observe.live.captures import Capture
from cgcheck.engine.observe.live.probes import Built
from cgcheck.engine.observe.live.rows import RowSums
from cgcheck.engine.observe.recorder import MODES
from cgcheck.engine.observe.snapshot import Snapshot
from cgcheck.graphs import Block
from cgcheck.graphs.memory import Allocator


class LiveRecorder:
    """`patches` and `attach` call the methods that are named for events."""

    def __init__(self, watcher: Watcher, allocator: Allocator, pinned: bool) -> None:
        self._watcher, self._allocator, self._rows = watcher, allocator, RowSums(pinned)
        self.off = False
        self.facts: LiveFacts | None = None
        """Once the graphs are captured."""
        self.serves = False
        """Until then only addresses are checked, as a stale one can crash the warm-up."""
        self._captures: WeakKeyDictionary[Any, Capture] = WeakKeyDictionary()
        self._capturing: tuple[Capture, Snapshot, list[Block]] | None = None
        self._role: Role = "target"
        self._descriptor: Any = None
        self._built = self._of_target = Built()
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
                self.off, self._capturing = True, None
                self._built = self._of_target = Built()
                place = traceback.extract_tb(error.__traceback__)[-1]
                self._watcher.turned_off(f"{error!r} in {place.name}")

        return call

    def captured_all(self, facts: LiveFacts) -> None:
        self._capturing, self._built, self._of_target = None, Built(), Built()
        self.facts = facts
        self.look_for_frees()
        self._watcher.started(facts)

    def dispatched(self, role: Role, manager: Any, descriptor: Any) -> None:
        if role == "target":
            self._descriptor, self._batch, self._of_target = descriptor, None, Built()
        elif self._role == "target":
            self._of_target = self._built
        # A drafter's first pass runs on the target's metadata, unless it builds its own.
        self._built = self._of_target if role == "first draft" else Built()
        self._role, self._checked = role, None

    def batch_prepared(self, states: Any, batch: Any) -> None:
        if not self.facts or self._batch or self._role != "target" or not self._descriptor:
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
            MODES[self._descriptor.cg_mode.name],
            self._descriptor.num_reqs or len(slots),
            self._descriptor.num_tokens,
        )

    def slots_mapped(self, by_layer: dict[str, Any]) -> None:
        self._built = Built(self._built.roots, by_layer)

    def metadata_built(self, inputs: object, groups: Any, by_layer: dict[str, Any]) -> None:
        layers = [group.layer_names[0] for of_a_cache in groups for group in of_a_cache]
        roots = {RUNNER: inputs} | {layer: by_layer.get(layer) for layer in layers}
        self._built = Built(roots, self._built.slot_mappings)
        self._capturing = self._checked = None

    def graph_captured(self, graph: Any) -> None:
        if not self._capturing:
            snapshot = self._built.snapshot()
            self._capturing = Capture(snapshot), snapshot, self._allocator.blocks()
        capture, snapshot, blocks = self._capturing
        capture.add(graph.launches(), snapshot, blocks)
        self._captures[graph] = capture

    def graph_replayed(self, graph: Any) -> None:
        capture = self._captures.get(graph)
        if capture is self._checked or not (capture and self._batch and self.facts):
            return
        self._checked = capture
        fields, freed = capture.changed_fields(self._built), capture.newly_freed()
        if fields or freed:
            evidence = self._batch.evidence(self._role, self.facts.rank)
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
        """A replay that reads unmapped memory kills the worker, before any later look."""
        if self.facts:
            self.look_for_frees()

    def look_for_frees(self) -> None:
        with self._looking:
            blocks = set(self._allocator.blocks())
            for capture in set(self._captures.values()):
                capture.look_for_frees(blocks)
