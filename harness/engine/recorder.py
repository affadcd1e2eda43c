"""Follows one engine: what each graph was captured with, and what each step built and replayed."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from harness.engine.snapshot import Key, Snapshot, compare, readers, take_snapshot
from harness.engine.walk import reachable_scalars
from harness.errors import BrokenRun
from harness.evidence import Field, Freed, StepEvidence
from harness.graphs import Block, Reader
from harness.graphs.memory import Allocator, blocks_held
from harness.promise import Role
from harness.scenario import Step
from harness.spec import Mode

_MODES: dict[str, Mode] = {"NONE": "eager", "PIECEWISE": "piecewise", "FULL": "full"}


class _Capture(NamedTuple):
    snapshot: Snapshot
    read_by: dict[Key, list[Reader]]
    held: dict[Block, Reader]
    scalars: dict[str, int | float]


@dataclasses.dataclass
class _Pass:
    """One dispatch, of the model or of its drafter."""

    manager: Any = None
    descriptor: Any = None
    replayed: list[Any] = dataclasses.field(default_factory=list)
    metadata: Snapshot = dataclasses.field(default_factory=dict)
    scalars: dict[str, int | float] = dataclasses.field(default_factory=dict)
    layers: list[str] = dataclasses.field(default_factory=list)
    slot_mappings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def built(self) -> Snapshot:
        slots = {
            layer: SimpleNamespace(forward_slot_mapping=self.slot_mappings.get(layer))
            for layer in self.layers
        }
        return self.metadata | take_snapshot(slots)


class Recorder:
    """`patches` calls the methods that are named for events."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.runner: Any = None
        self.caches: dict[str, Any] = {}
        self.eager_only = False
        self.compilations = 0
        self.compiled_in_capture = ""
        self._captures: dict[Any, _Capture] = {}
        self._passes: dict[Role, _Pass] = {}
        self._untold: set[Role] = set()
        self._current = _Pass()
        self._for_capture: Snapshot | None = None
        self._aside: list[Any] | None = None

    def dispatched(self, role: Role, manager: Any, descriptor: Any) -> None:
        if role == "target":
            self._passes = {}
        self._untold.add(role)
        self._current = self._passes[role] = _Pass(manager, descriptor)

    def slots_mapped(self, by_layer: dict[str, Any]) -> None:
        self._current.slot_mappings = by_layer

    def metadata_built(self, inputs: object, groups: Any, by_layer: dict[str, Any]) -> None:
        """Comes before any forward, which may change the metadata."""
        if self.eager_only:
            return
        layers = [group.layer_names[0] for of_a_cache in groups for group in of_a_cache]
        roots = {"the runner": inputs} | {layer: by_layer.get(layer) for layer in layers}
        self._current.metadata, self._current.layers = take_snapshot(roots), layers
        self._current.scalars = {
            f"{name} of {layer}": value
            for layer in layers
            for name, value in reachable_scalars(by_layer.get(layer)).items()
        }
        self._for_capture = None

    def graph_captured(self, graph: Any) -> None:
        """The pieces of one piecewise graph share one snapshot."""
        if self._aside is not None:
            self._aside.append(graph)
            return
        built = self._for_capture = self._for_capture or self._current.built()
        launches = graph.launches()
        held = blocks_held(launches, self._allocator.blocks())
        self._allocator.pool_was_used()
        scalars = self._current.scalars
        self._captures[graph] = _Capture(built, readers(built, launches), held, scalars)

    def graph_replayed(self, graph: Any) -> None:
        if graph in self._captures:
            self._current.replayed.append(graph)

    @contextlib.contextmanager
    def setting_aside(self) -> Iterator[list[Any]]:
        """The graphs that are captured meanwhile are not the engine's, and go into this list."""
        self._aside = []
        try:
            yield self._aside
        finally:
            self._aside = None
            self._allocator.pool_was_used()

    def evidence(self, label: str, step: Step, role: Role = "target") -> StepEvidence:
        """About the step that has just been launched."""
        # A pass is taken only once, so that a dispatch that went unseen cannot pass for it.
        seen = self._passes.get(role, _Pass()) if role in self._untold else _Pass()
        self._untold.discard(role)
        hooks = {"dispatch_cg_and_sync_dp": seen.descriptor}
        if role == "target":
            hooks |= {
                "prepare_attn": seen.layers,
                "build_slot_mappings_by_layer": seen.slot_mappings,
            }
        if silent := [name for name, result in hooks.items() if not result]:
            raise BrokenRun(f"this vLLM ran a step without {silent[0]}, which cgcheck relies on")
        full_graphs = set(seen.manager.graphs.values())
        kinds: set[Mode] = {"full" if g in full_graphs else "piecewise" for g in seen.replayed}
        # A graph of all the later drafts builds its own metadata, so the step has none.
        fields = self._fields(seen) if seen.metadata else []
        if role == "target" and seen.replayed and not any(field.read_by for field in fields):
            raise BrokenRun(
                "the graphs seem to read no input, so their addresses cannot be checked"
            )
        return StepEvidence(
            label,
            step,
            dispatched=_MODES[seen.descriptor.cg_mode.name],
            replayed=tuple(sorted(kinds)),
            padded_requests=seen.descriptor.num_reqs or len(step.queries),
            padded_tokens=seen.descriptor.num_tokens,
            fields=tuple(fields),
            role=role,
            freed=self._freed(seen),
        )

    @property
    def descriptor(self) -> Any:
        """How the model's latest step was dispatched."""
        return self._passes["target"].descriptor

    @property
    def replayed(self) -> list[Any]:
        """The graphs of the model's latest step."""
        return list(dict.fromkeys(self._passes["target"].replayed))

    def scalar_changes(self, graph: Any) -> tuple[str, ...]:
        """The numbers in the latest step's metadata that were others at the graph's capture."""
        captured, live = self._captures[graph].scalars, self._passes["target"].scalars
        return tuple(
            f"{name} from {captured[name]} to {value}"
            for name, value in live.items()
            if name in captured and str(captured[name]) != str(value)
        )

    def _freed(self, seen: _Pass) -> tuple[Freed, ...]:
        if not seen.replayed:
            return ()
        now = set(self._allocator.blocks())
        held = (item for graph in seen.replayed for item in self._captures[graph].held.items())
        return tuple(Freed(b.address, b.size, *user) for b, user in held if b not in now)

    def _fields(self, seen: _Pass) -> list[Field]:
        snapshots: dict[int, Snapshot] = {}
        read_by: defaultdict[int, defaultdict[Key, list[Reader]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for graph in seen.replayed:
            capture = self._captures[graph]
            snapshots[id(capture.snapshot)] = capture.snapshot
            for key, holders in capture.read_by.items():
                read_by[id(capture.snapshot)][key] += holders
        built = seen.built()
        return [
            field
            for number, captured in (snapshots or {0: {}}).items()
            for field in compare(captured, read_by[number], built)
        ]
