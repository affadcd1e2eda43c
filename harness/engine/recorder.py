"""Follows one engine: what each graph was captured with, and what each step built and replayed."""

from collections import defaultdict
from types import SimpleNamespace
from typing import Any, NamedTuple

from harness.engine.snapshot import Key, Snapshot, compare, readers, take_snapshot
from harness.errors import BrokenRun
from harness.evidence import StepEvidence
from harness.scenario import Step
from harness.spec import Mode

_MODES: dict[str, Mode] = {"NONE": "eager", "PIECEWISE": "piecewise", "FULL": "full"}


class _Capture(NamedTuple):
    snapshot: Snapshot
    read_by: dict[Key, list[str]]


class Recorder:
    """`patches` calls the methods that are named for events."""

    def __init__(self) -> None:
        self.runner: Any = None
        self.eager_only = False
        self._captures: dict[Any, _Capture] = {}
        self._slot_mappings: dict[str, Any] = {}
        self._built: Snapshot = {}
        self._descriptor: Any = None
        self._replayed: list[Any] = []

    def dispatched(self, descriptor: Any) -> None:
        self._descriptor = descriptor
        self._replayed = []

    def slots_mapped(self, by_layer: dict[str, Any]) -> None:
        self._slot_mappings = by_layer

    def metadata_built(self, batch: Any, block_tables: Any, by_layer: dict[str, Any]) -> None:
        """Comes before any forward, which may change the metadata."""
        if self.eager_only:
            return
        inputs = {
            name: getattr(batch, name)
            for name in ("input_ids", "positions", "query_start_loc", "seq_lens")
        }
        roots: dict[str, object] = {
            "the runner": SimpleNamespace(**inputs, block_tables=block_tables)
        }
        slots: dict[str, object] = {}
        for groups in self.runner.attn_groups:
            for group in groups:
                layer = group.layer_names[0]
                roots[layer] = by_layer.get(layer)
                slots[layer] = SimpleNamespace(forward_slot_mapping=self._slot_mappings.get(layer))
        self._built = take_snapshot(roots) | take_snapshot(slots)

    def graph_captured(self, graph: Any) -> None:
        self._captures[graph] = _Capture(self._built, readers(self._built, graph.launches()))

    def graph_replayed(self, graph: Any) -> None:
        self._replayed.append(graph)

    def evidence(self, label: str, step: Step) -> StepEvidence:
        """About the step that has just been launched."""
        full_graphs = set(self.runner.cudagraph_manager.graphs.values())
        kinds: set[Mode] = {"full" if g in full_graphs else "piecewise" for g in self._replayed}
        # The pieces of one piecewise graph were captured with the same metadata.
        snapshots: dict[int, Snapshot] = {}
        read_by: defaultdict[int, defaultdict[Key, list[str]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for graph in self._replayed:
            capture = self._captures[graph]
            snapshots[id(capture.snapshot)] = capture.snapshot
            for key, names in capture.read_by.items():
                read_by[id(capture.snapshot)][key] += names
        fields = [
            field
            for number, captured in (snapshots or {0: {}}).items()
            for field in compare(captured, read_by[number], self._built)
        ]
        if self._replayed and not any(field.read_by for field in fields):
            raise BrokenRun(
                "the graphs seem to read no input, so their addresses cannot be checked"
            )
        return StepEvidence(
            label,
            step,
            dispatched=_MODES[self._descriptor.cg_mode.name],
            replayed=tuple(sorted(kinds)),
            padded_requests=self._descriptor.num_reqs or len(step.queries),
            padded_tokens=self._descriptor.num_tokens,
            fields=tuple(fields),
        )
