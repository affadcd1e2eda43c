"""Follows a scenario's steps, and sends what the audits and reruns of each have shown."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import Inspection
from cgcheck.core.step import Query, StepId
from cgcheck.engine import older_vllm
from cgcheck.engine.inspect import patches
from cgcheck.engine.inspect.allowed_writes import AllowedWrites, Blocks
from cgcheck.engine.inspect.audit import Audit
from cgcheck.engine.inspect.cache_layers import Layouts, cache_layers, memory_of
from cgcheck.engine.inspect.drafts import DraftRepeater
from cgcheck.engine.inspect.forward import Forward
from cgcheck.engine.inspect.model_inputs import ModelInputs, PaddedLengths
from cgcheck.engine.inspect.recompiles import beyond_the_recompile_limit
from cgcheck.engine.inspect.repeater import Repeater
from cgcheck.engine.inspect.reruns import rerun
from cgcheck.engine.observe.patches import drafter_modules
from cgcheck.engine.observe.recorder import Recorder
from cgcheck.process.channel import Channel
from cgcheck.process.messages import Inspected
from cgcheck.scenarios.schedule import ScheduledStep


class StepFollower(Protocol):
    """What a pass through a scenario's own steps tells of its way."""

    def begin(self, seed: int) -> None: ...
    def after_pause(self) -> None: ...
    def before_step(
        self, scheduled: ScheduledStep, output: Any, blocks: Blocks, busy: bool
    ) -> None: ...
    def after_forward(self) -> None: ...
    def after_step(self) -> None: ...
    def after_drafts(
        self, first: StepId, spans: Sequence[Query], take_rows: Callable[[], torch.Tensor], /
    ) -> None: ...


class Inspector:
    _scheduled: ScheduledStep
    _allowed: AllowedWrites
    _seen: Inspection
    _inputs: ModelInputs

    def __init__(
        self, recorder: Recorder, channel: Channel, layouts: Layouts, reserved: Sequence[int]
    ) -> None:
        self._recorder, self._channel, self._reserved = recorder, channel, reserved
        self.layers = cache_layers(recorder.runner, recorder.caches, layouts)
        self.memory = memory_of(self.layers, recorder.runner.device)
        self.audit, self.before = Audit(self.layers, self.memory), torch.empty_like(self.memory)
        self._seeded = torch.Generator(self.before.device)
        self._awaits_forward = self._busy = False
        self._lengths = PaddedLengths(recorder.runner)
        patches.once_inputs_are_filled(recorder.runner, self._before_forward)
        self._drafts: DraftRepeater | None = None
        if drafter_modules(recorder.runner.speculator):
            self._drafts = DraftRepeater(recorder, self.layers, self.before, self._seeded, channel)

    @torch.inference_mode()
    def begin(self, seed: int) -> None:
        self._seeded.manual_seed(seed)
        self.audit.settle()

    @torch.inference_mode()
    def after_pause(self) -> None:
        """A sleep has discarded the cache."""
        self.audit.settle()

    @torch.inference_mode()
    def before_step(
        self,
        scheduled: ScheduledStep,
        output: Any,
        blocks: Blocks,
        busy: bool,
        hits: Mapping[int, int] = {},
        loaded: Sequence[int] = (),
    ) -> None:
        """If another data-parallel rank is `busy`, an idle one takes part in its reruns."""
        config = self._recorder.runner.vllm_config
        drafts, lookahead = config.num_speculative_tokens, older_vllm.lookahead(config)
        self._scheduled, self._seen = scheduled, Inspection()
        self._allowed = AllowedWrites(
            scheduled.step.queries, output, blocks, drafts, hits, self._reserved, loaded, lookahead
        )
        self._awaits_forward = self._busy = busy
        if scheduled.step.queries:
            self._lengths.make_stale()

    def _before_forward(self, inputs: ModelInputs) -> None:
        if not self._awaits_forward:
            return
        self._awaits_forward, self._inputs = False, inputs
        self.audit.mark(self._allowed, self._seeded)
        # A padding row that kept its old token would write what its old slot holds anyway.
        inputs.poison_padding(self._seeded)
        if not self._scheduled.id.context:
            inputs.keep()
            self.before.copy_(self.memory)

    @torch.inference_mode()
    def after_forward(self) -> None:
        """Leaves the cache and the hidden states as it finds them."""
        recorder, scheduled, seen = self._recorder, self._scheduled, self._seen
        if self._awaits_forward:
            raise BrokenRun("this vLLM ran a step without prepare_inputs, which cgcheck relies on")
        if scheduled.id.context or not self._busy:
            return
        lengths = self._lengths.of_padding(recorder.descriptor) if scheduled.step.queries else {}
        self.audit.look(self._allowed, seen)
        seen.stale_lengths = tuple(name for name, values in lengths.items() if values.any())
        self._report()  # It may explain a crash of the reruns.
        during = f"{scheduled.id.label}: {scheduled.step.text[:100]}"
        self._channel.enter("rerun", f"{during}, run again", scheduled.id)
        forward = Forward(recorder, self._inputs)
        repeater = Repeater(
            forward, self.layers, self._allowed, self.before, self._seeded, self._channel
        )
        with beyond_the_recompile_limit():
            rerun(repeater, seen)
        repeater.reset()
        self._inputs.leave()
        self.audit.restore()
        if self._drafts:
            self._drafts.due = True

    @torch.inference_mode()
    def after_step(self) -> None:
        """The drafter and the runner write after the forward, too."""
        looked = self._busy and not self._scheduled.id.context
        drafted = any(layer.of_drafter for layer in self.layers)
        if drafted or not (looked and self.audit.is_settled()):
            self.audit.look(self._allowed, self._seen)
        self._seen.audited = True
        self._report()

    @torch.inference_mode()
    def after_drafts(
        self, first: StepId, spans: Sequence[Query], take_rows: Callable[[], torch.Tensor]
    ) -> None:
        """Follows `after_step`. What it sees counts for the drafter's `first` pass."""
        if self._drafts and not first.context:
            self._channel.enter("rerun", f"{first.label}, run again", first)
            with beyond_the_recompile_limit():
                seen = self._drafts.inspect(self._allowed, spans, take_rows)
            self.audit.restore()
            self._channel.send(Inspected(first, seen))

    def _report(self) -> None:
        self._channel.send(Inspected(self._scheduled.id, self._seen))
