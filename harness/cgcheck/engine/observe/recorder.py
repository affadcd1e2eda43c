"""Follows one engine: what each graph was captured with, and what each step built and replayed."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vllm.sequence import IntermediateTensors

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import FreedMemory, ScalarChange, StepEvidence, TensorField
from cgcheck.core.spec import Mode
from cgcheck.core.step import Query, Role, Step, StepId
from cgcheck.engine.observe.observer import Observer, Pass, drafter_roots
from cgcheck.engine.observe.snapshot import Held, Key, Snapshot, compare, readers, take_snapshot
from cgcheck.engine.observe.walk import reachable_scalars
from cgcheck.graphs import Block, Reader
from cgcheck.graphs.memory import Allocator, blocks_held


class _Capture(NamedTuple):
    snapshot: Snapshot
    read_by: dict[Key, list[Reader]]
    held: dict[Block, Reader]
    scalars: dict[Key, int | float]
    unread: tuple[str, ...]
    of_drafter: tuple[Snapshot, dict[Key, list[Reader]]]
    """The drafter's own tensors, with their readers."""


class Recorder(Observer):
    """The observer of a driven engine, which turns each step into evidence."""

    def __init__(self, allocator: Allocator) -> None:
        super().__init__(allocator)
        self.runner: Any = None
        self.caches: dict[str, Any] = {}
        self.builder_arguments: dict[tuple[str, ...], tuple[Any, Any]] = {}
        """By the layers of an attention group, those that its builders were made with."""
        self.follows_addresses = True
        """Without it, the evidence says only how each step was dispatched."""
        self.sent: Any = None
        """What the latest step of an earlier pipeline stage has handed on."""
        self.replays = 0
        self.replayed_sites: set[str] = set()
        """The functions that captured the graphs of the steps so far."""
        self.compiled_in_capture = ""
        self._captures: dict[Any, _Capture] = {}
        self._untold: set[Role] = set()
        self._for_capture: Snapshot | None = None
        self._aside: list[Any] | None = None
        self._follower: Callable[[], None] | None = None

    def dispatched(self, role: Role, manager: Any, descriptor: Any) -> None:
        super().dispatched(role, manager, descriptor)
        self._untold.add(role)

    def metadata_built(self, inputs: object, groups: Any, by_layer: dict[str, Any]) -> None:
        super().metadata_built(inputs, groups, by_layer)
        current, roots, self.current.roots = self.current, self.current.roots, {}
        if self.follows_addresses:
            current.metadata, self._for_capture = take_snapshot(roots), None
            scalars = {layer: reachable_scalars(roots[layer]) for layer in current.layers}
            current.scalars = {(k, name): v for k in scalars for name, v in scalars[k].items()}

    def graph_captured(self, graph: Any) -> None:
        """The pieces of one piecewise graph share one snapshot."""
        if self._aside is not None:
            self._aside.append(graph)
            return
        built = self._for_capture = self._for_capture or self.current.snapshot()
        launches = graph.launches()
        held = blocks_held(launches, self.allocator.blocks())
        self.allocator.pool_was_used()
        scalars = self.current.scalars
        unread = tuple(launch.name for launch in launches if not launch.readable)
        own = self._drafter_tensors()
        of_drafter = own, readers(own, launches) if own else {}
        read_by = readers(built, launches)
        self._captures[graph] = _Capture(built, read_by, held, scalars, unread, of_drafter)

    def graph_replayed(self, graph: Any) -> None:
        if graph in self._captures:
            self.current.replayed.append(graph)
            self.replays += 1

    def step_launched(self, result: Any) -> None:
        """A step without tokens leaves no state, and a dummy run has no request that is known."""
        self.sent = result if isinstance(result, IntermediateTensors) else None
        state = self.runner.execute_model_state if self._follower else None
        known = state and state.input_batch.req_ids[0] in self.runner.req_states.req_id_to_index
        if self._follower and known:
            self._follower()

    @contextlib.contextmanager
    def setting_aside(self) -> Iterator[list[Any]]:
        """The graphs that are captured meanwhile are not the engine's, and go into this list."""
        self._aside = []
        try:
            yield self._aside
        finally:
            self._aside = None
            self.allocator.pool_was_used()

    @contextlib.contextmanager
    def following(
        self, notify: Callable[[StepEvidence], None], request_number: Callable[[str], int]
    ) -> Iterator[None]:
        """Gives the evidence of each step that the engine makes meanwhile, whoever schedules it."""
        numbers = itertools.count(1)

        def follow() -> None:
            notify(self.evidence(StepId(next(numbers)), _batch(self.runner, request_number)))

        self._follower = follow
        try:
            yield
        finally:
            self._follower = None

    def evidence(self, step_id: StepId, step: Step) -> StepEvidence:
        """About the step that has just been launched."""
        role = step_id.role
        # A pass is taken only once, so that a dispatch that went unseen cannot pass for it.
        seen = self.passes.get(role, Pass()) if role in self._untold else Pass()
        self._untold.discard(role)
        hooks = {"dispatch_cg_and_sync_dp": seen.descriptor}
        if role == "target":
            hooks |= {
                "prepare_attn": seen.layers,
                "build_slot_mappings_by_layer": seen.slot_mappings or not self.caches,
            }
        if silent := [name for name, result in hooks.items() if not result]:
            raise BrokenRun(f"this vLLM ran a step without {silent[0]}, which cgcheck relies on")
        self.replayed_sites.update(graph.site for graph in (*seen.builds, *seen.replayed))
        full_graphs = set(seen.manager.graphs.values())
        kinds: set[Mode] = {"full" if g in full_graphs else "piecewise" for g in seen.replayed}
        # A graph of all the later drafts builds its own metadata, so the step has none.
        fields = self._fields(seen) if seen.metadata else []
        if role != "target" and self.follows_addresses:
            fields += self._drafter_fields(seen)
        dispatched = seen.mode
        graphed = role == "target" and dispatched != "eager" and seen.replayed
        if graphed and fields and not any(field.read_by for field in fields):
            raise BrokenRun(
                "the graphs seem to read no input, so their addresses cannot be checked"
            )
        return StepEvidence(
            step_id,
            step,
            dispatched=dispatched,
            replayed=tuple(sorted(kinds)),
            padded_requests=seen.descriptor.num_reqs or len(step.queries),
            padded_tokens=seen.descriptor.num_tokens,
            fields=tuple(fields),
            freed=self._freed(seen),
            unread_nodes=tuple(
                sorted({n for g in seen.replayed for n in self._captures[g].unread})
            ),
        )

    @property
    def descriptor(self) -> Any:
        """How the model's latest step was dispatched."""
        return self.passes["target"].descriptor

    @property
    def replayed(self) -> list[Any]:
        """The graphs of the model's latest step."""
        return list(dict.fromkeys(self.passes["target"].replayed))

    @property
    def metadata(self) -> Snapshot:
        """That of the model's latest step."""
        return self.passes["target"].snapshot()

    @property
    def captured_tensors(self) -> list[Held]:
        return [held for capture in self._captures.values() for held in capture.snapshot.values()]

    def captured_with(self, graphs: list[Any]) -> Snapshot:
        """The tensors that these graphs read."""
        captures = map(self._captures.__getitem__, graphs)
        return {key: c.snapshot[key] for c in captures for key in c.read_by if c.read_by[key]}

    def captured_scalars(self, graph: Any) -> dict[Key, int | float]:
        """The numbers in the metadata of the graph's capture."""
        return self._captures[graph].scalars

    def scalar_changes(self, graph: Any) -> tuple[ScalarChange, ...]:
        """The numbers in the latest step's metadata that were others at the graph's capture."""
        captured, live = self._captures[graph].scalars, self.passes["target"].scalars
        return tuple(
            ScalarChange(*key, str(captured[key]), str(value))
            for key, value in live.items()
            if key in captured and str(captured[key]) != str(value)
        )

    def _freed(self, seen: Pass) -> tuple[FreedMemory, ...]:
        if not seen.replayed:
            return ()
        now = set(self.allocator.blocks())
        graphs = (*seen.builds, *seen.replayed)
        held = (item for graph in graphs for item in self._captures[graph].held.items())
        return tuple(FreedMemory(b.address, b.size, *user) for b, user in held if b not in now)

    def _drafter_tensors(self) -> Snapshot:
        return take_snapshot(drafter_roots(self.runner and self.runner.speculator))

    def _drafter_fields(self, seen: Pass) -> list[TensorField]:
        live = self._drafter_tensors() if seen.replayed else {}
        graphs = dict.fromkeys(seen.replayed)
        fields = (f for g in graphs for f in compare(*self._captures[g].of_drafter, live))
        return list({field.name: field for field in fields if field.read_by}.values())

    def _fields(self, seen: Pass) -> list[TensorField]:
        found: dict[int, tuple[Snapshot, dict[Key, list[Reader]]]] = {}
        for capture in map(self._captures.__getitem__, seen.replayed):
            _, read_by = found.setdefault(id(capture.snapshot), (capture.snapshot, {}))
            for key, holders in capture.read_by.items():
                read_by.setdefault(key, []).extend(holders)
        built = seen.snapshot()
        return [field for each in found.values() or [({}, {})] for field in compare(*each, built)]


def _batch(runner: Any, request_number: Callable[[str], int]) -> Step:
    """The latest step, in the runner's order."""
    batch, states, queries = runner.execute_model_state.input_batch, runner.req_states, []
    for name, count in zip(batch.req_ids, batch.num_scheduled_tokens.tolist(), strict=True):
        slot = states.req_id_to_index[name]
        start, prompt = int(states.num_computed_tokens_np[slot]), states.prefill_len.np[slot]
        queries.append(Query(request_number(name), start, count, decode=bool(start >= prompt)))
    return Step(tuple(queries))
