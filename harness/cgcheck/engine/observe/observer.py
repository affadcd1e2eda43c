"""Follows an engine's passes: how each was dispatched, what it built, and what it replayed.

The matrix and `watch` both observe through this. They differ in what they keep: the matrix holds
every tensor for its reruns, and a live server must hold none.
"""

import dataclasses
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from cgcheck.core.evidence import RUNNER
from cgcheck.core.spec import Mode
from cgcheck.core.step import Role
from cgcheck.engine.observe.snapshot import Key, Snapshot, take_snapshot
from cgcheck.graphs.memory import Allocator

MODES: dict[str, Mode] = {"NONE": "eager", "PIECEWISE": "piecewise", "FULL": "full"}
SLOTS = "forward_slot_mapping"


def drafter_inputs(runner: Any) -> object:
    return SimpleNamespace(
        drafter=runner.speculator.input_buffers,
        drafter_block_tables=runner.block_tables.input_block_tables,
        drafter_slot_mappings=runner.block_tables.slot_mappings,
    )


def drafter_roots(drafter: Any) -> dict[str, object]:
    """Its own tensors are no metadata, but its graphs also hold the head that picks the drafts."""
    if not hasattr(drafter, "model"):
        return {}
    own = {name: each for name, each in vars(drafter).items() if torch.is_tensor(each)}
    return {"the drafter": SimpleNamespace(**own)}


@dataclasses.dataclass
class Pass:
    """One dispatch, of the model or of its drafter."""

    manager: Any = None
    descriptor: Any = None
    replayed: list[Any] = dataclasses.field(default_factory=list)
    builds: list[Any] = dataclasses.field(default_factory=list)
    """The graphs that were replayed to build its metadata, or to encode its images."""
    layers: list[str] = dataclasses.field(default_factory=list)
    """The first layer of each attention group."""
    slot_mappings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    roots: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """The runner's inputs and each layer's metadata, while nobody has taken a snapshot of them."""
    metadata: Snapshot = dataclasses.field(default_factory=dict)
    scalars: dict[Key, int | float] = dataclasses.field(default_factory=dict)

    @property
    def mode(self) -> Mode:
        return MODES[self.descriptor.cg_mode.name]

    def snapshot(self) -> Snapshot:
        slots = {n: SimpleNamespace(**{SLOTS: self.slot_mappings.get(n)}) for n in self.layers}
        return self.metadata | take_snapshot(self.roots) | take_snapshot(slots)


class Observer:
    """`patches` calls the methods that are named for events."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self.passes: dict[Role, Pass] = {}
        """Those of the latest step."""
        self.role: Role = "target"
        self.current = Pass()

    def guarded(self, hook: Callable[..., object]) -> Callable[..., object]:
        """Every hook goes through this. By default an error ends the engine."""
        return hook

    def dispatched(self, role: Role, manager: Any, descriptor: Any) -> None:
        if role == "target":
            self.passes = {}
        # A drafter's first pass runs on the target's metadata, unless it builds its own.
        shared = self.passes.get("target", Pass()) if role == "first draft" else Pass()
        own = dataclasses.replace(shared, manager=manager, descriptor=descriptor, replayed=[])
        self.role, self.current, self.passes[role] = role, own, own

    def slots_mapped(self, by_layer: dict[str, Any]) -> None:
        self.current.slot_mappings = by_layer

    def metadata_built(self, inputs: object, groups: Any, by_layer: dict[str, Any]) -> None:
        """Comes before any forward, which may change the metadata."""
        layers = [group.layer_names[0] for of_a_cache in groups for group in of_a_cache]
        self.current.layers = layers
        if self.role == "target":  # A drafter builds anew between its replays.
            self.current.builds, self.current.replayed = self.current.replayed, []
        self.current.roots = {RUNNER: inputs} | {layer: by_layer.get(layer) for layer in layers}

    def graph_captured(self, graph: Any) -> None:
        raise NotImplementedError

    def graph_replayed(self, graph: Any) -> None:
        raise NotImplementedError
