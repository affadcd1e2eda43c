"""Stops a pass at one step, which can then be run again with other metadata."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from cgcheck.core.evidence import Inspection, Poison
from cgcheck.core.step import Query, StepId
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect import patches
from cgcheck.engine.inspect.allowed_writes import AllowedWrites, Blocks
from cgcheck.engine.inspect.audit import Audit
from cgcheck.engine.inspect.forward import Forward
from cgcheck.engine.inspect.inspector import Inspector
from cgcheck.engine.inspect.model_inputs import ModelInputs
from cgcheck.engine.inspect.recompiles import beyond_the_recompile_limit
from cgcheck.engine.inspect.repeater import Outcome, Repeater
from cgcheck.engine.models.truths import TrueRows
from cgcheck.engine.observe.recorder import Recorder
from cgcheck.engine.observe.snapshot import Key, take_snapshot
from cgcheck.engine.tensors import row_errors
from cgcheck.graphs.memory import as_bytes
from cgcheck.process.channel import Channel
from cgcheck.scenarios.schedule import ScheduledStep

Values = Mapping[Key, torch.Tensor]
"""For some fields of the metadata, all that they are to hold."""
_LARGEST_BUFFER = 64 << 20
_POISONS: tuple[Poison, ...] = ("padding rows", "unused cache")


class Earlier:
    """What the builders' and the runner's buffers held before a step."""

    def __init__(self, recorder: Recorder) -> None:
        runner = recorder.runner
        builders = [g.metadata_builders for of_a_cache in runner.attn_groups for g in of_a_cache]
        roots = {"builders": builders, "runner": (runner.input_buffers, runner.block_tables)}
        held = [*take_snapshot(roots).values(), *recorder.captured_tensors]
        storages = {s.data_ptr(): s for s in (each.tensor.untyped_storage() for each in held)}
        small = {at: s for at, s in storages.items() if s.size() <= _LARGEST_BUFFER}
        # An original that is kept cannot give its address to a new tensor.
        self._copies = {at: (s, as_bytes(s).clone()) for at, s in small.items()}

    def of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None for one that the step has made."""
        if not (found := self._copies.get(tensor.untyped_storage().data_ptr())):
            return None
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(found[1].untyped_storage(), *layout)


class HeldStep:
    def __init__(
        self,
        repeater: Repeater,
        allowed: AllowedWrites,
        blocks: Blocks,
        audit: Audit,
        earlier: Earlier,
        built_from: tuple[Any, ...],
        truth: TrueRows,
        tolerance: float,
    ) -> None:
        """`built_from` are the arguments of the runner's `prepare_attn`."""
        self.repeater, self.forward = repeater, repeater.forward
        self.blocks, self.earlier, self.built_from = blocks, earlier, built_from
        self.fields = repeater.recorder.metadata
        self._allowed, self._audit, self.tolerance = allowed, audit, tolerance
        by_name = {str(query.request): query for query in allowed.queries}
        self.queries: list[Query] = [by_name[name] for name in self.forward.batch.req_ids]
        """In the runner's order."""
        self.truth = truth.rows(query.without_placeholders for query in self.queries)
        judged = [n < q.without_placeholders.count for q in self.queries for n in range(q.count)]
        self._judged = torch.tensor(judged, device=self.truth.device)

    def errors(self, rows: torch.Tensor) -> torch.Tensor:
        """For each row of the step. A placeholder's has none."""
        errors = torch.zeros(len(rows), device=rows.device)
        return errors.masked_scatter(self._judged, row_errors(rows[self._judged], self.truth))

    def truth_of(self, row: int) -> torch.Tensor:
        return self.truth[int(self._judged[:row].sum())]

    def is_right(self, values: Values) -> bool:
        """Whether with these it gives the true rows under poison, and writes only where it may."""
        seen = Inspection()
        outcome = self.run(values, seen)
        wrong = seen.stray or float(self.errors(outcome.rows).max()) > self.tolerance
        return not self.repeater.channel.on_any_rank("a wrong step", wrong)

    def run(self, values: Values, seen: Inspection | None = None) -> Outcome:
        kept = {key: self.fields[key].tensor.clone() for key in values}

        def step() -> None:
            self._fill(values)
            self._audit.settle()
            self.forward.replay()
            self._audit.look(self._allowed, seen or Inspection())

        outcome = self.repeater.run(step, _POISONS)
        self._fill(kept)
        return outcome

    def _fill(self, values: Values) -> None:
        for key, new in values.items():
            self.fields[key].tensor.copy_(new)


class StepHolder:
    """Follows a pass in place of the inspector, with whose copies of the cache it works."""

    def __init__(self, recorder: Recorder, inspector: Inspector, channel: Channel) -> None:
        self._recorder, self._inspector, self._channel = recorder, inspector, channel
        self._due = False
        patches.once_inputs_are_filled(recorder.runner, self._before_forward)
        hooks.PREPARE_ATTN.before(self._building, on=recorder.runner.model_state)

    def wait_for(self, step: StepId, look_into: Callable[..., None]) -> None:
        """It gets the first arguments of `HeldStep`."""
        self._step, self._look_into = step, look_into

    @torch.inference_mode()
    def before_step(
        self, scheduled: ScheduledStep, output: Any, blocks: Blocks, busy: bool
    ) -> None:
        if scheduled.id == self._step:
            drafts = self._recorder.runner.vllm_config.num_speculative_tokens
            self._allowed = AllowedWrites(scheduled.step.queries, output, blocks, drafts)
            self._due, self._blocks, self._earlier = True, blocks, Earlier(self._recorder)

    def _building(self, *arguments: Any) -> None:
        if self._due:
            self._built_from = arguments

    def _before_forward(self, inputs: ModelInputs) -> None:
        if self._due:
            self._inputs = inputs
            inputs.keep()
            self._inspector.before.copy_(self._inspector.memory)

    @torch.inference_mode()
    def after_forward(self) -> None:
        if not self._due:
            return
        self._due, own = False, self._inspector
        forward, seeded = Forward(self._recorder, self._inputs), torch.Generator(own.before.device)
        repeater = Repeater(forward, own.layers, self._allowed, own.before, seeded, self._channel)
        parts = self._allowed, self._blocks, own.audit, self._earlier, self._built_from
        with beyond_the_recompile_limit():
            self._look_into(repeater, *parts)
        repeater.run(forward.replay)  # The later steps find the cache as this one leaves it.
        del self._earlier

    def begin(self, seed: int) -> None: ...
    def after_pause(self) -> None: ...
    def after_step(self) -> None: ...
    def after_drafts(self, *arguments: Any) -> None: ...
