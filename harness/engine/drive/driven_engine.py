"""vLLM's engine, started so that cgcheck can choose its batches and its tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from harness.core.evidence import StepEvidence
from harness.core.spec import Setup
from harness.core.step import Query, Step, StepId
from harness.engine.drive import patches
from harness.engine.drive.drafter import Drafter
from harness.engine.drive.kv_scales import set_kv_scales
from harness.engine.drive.waiting import Downloads, sleep_while_waiting
from harness.engine.observe.patches import observe
from harness.process.channel import Channel
from harness.process.messages import Repeated

_STALL_CYCLES = 50_000_000
"""About 25 ms, in which the host prepares several steps."""


class Output(NamedTuple):
    """The hidden states of real tokens, in the order of `spans`."""

    step: StepId
    spans: Sequence[Query]
    rows: torch.Tensor


class DrivenEngine:
    def __init__(self, setup: Setup, config: Any, channel: Channel, emulated: bool) -> None:
        self.setup, self.channel = setup, channel
        self.downloads = Downloads()
        self.recorder = observe(emulated)
        self.drafter: Drafter | None = None
        self.eager_only, self._stalls = False, not emulated
        patches.install(setup, channel, self._take_over)
        if not emulated:
            sleep_while_waiting()
        with patches.imports_stay_frozen():
            self.core: Any = EngineCore(config, Executor.get_class(config), False)
        self.runner: Any = self.recorder.runner
        torch.accelerator.synchronize()

    def begin(self, eagerly: bool) -> None:
        """Comes before each pass through a scenario."""
        self.eager_only, self.recorder.follows_addresses = eagerly, not eagerly

    def enter(self, step_id: StepId, step: Step | None = None) -> None:
        during = f"{step_id.label}: {step.text[:100]}" if step else step_id.label
        if self.eager_only:
            self.channel.enter("eager repeat", f"{during}, repeated eagerly", step_id)
        else:
            self.channel.enter("step", during, step_id)

    def stall(self) -> None:
        """Keeps this step's uploads pending while the host goes on to prepare the next."""
        if self._stalls and not self.eager_only:
            torch.cuda._sleep(_STALL_CYCLES)

    def send_evidence(self, evidence: StepEvidence) -> None:
        """Of an eager repeat, all that matters is whether it was one."""
        self.channel.send(Repeated(evidence.id, evidence.replayed) if self.eager_only else evidence)

    def _take_over(self, runner: Any) -> None:
        self.channel.enter("start", "setting up the backend")
        patches.force_eager_steps(runner, lambda: self.eager_only)
        set_kv_scales(runner)
        if self.setup.drafter:
            self.drafter = Drafter(runner.speculator)
