"""A started engine, as the players of scenarios see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from harness.engine import patches
from harness.engine.channel import Channel
from harness.engine.config import vllm_config
from harness.engine.drafter import Drafter
from harness.engine.recorder import Recorder
from harness.engine.waiting import Downloads, sleep_while_waiting
from harness.evidence import StepEvidence
from harness.graphs.memory import cuda_allocator
from harness.graphs.tape_memory import tape_allocator
from harness.promise import Role
from harness.scenario import Query, Step
from harness.spec import EngineSpec

_STALL_CYCLES = 50_000_000
"""About 25 ms, in which the host prepares several steps."""


class Output(NamedTuple):
    """The hidden states of real tokens, in the order of `spans`."""

    label: str
    spans: Sequence[Query]
    rows: torch.Tensor
    of_drafter: bool = False


class Stage:
    def __init__(self, spec: EngineSpec, channel: Channel, emulated: bool) -> None:
        self.channel = channel
        self.downloads = Downloads()
        self.limits = spec.setup.limits
        self.allocator = tape_allocator() if emulated else cuda_allocator()
        self.recorder = Recorder(self.allocator)
        self._stalls = not emulated
        self.drafter: Drafter | None = None
        patches.install(spec.setup, self.recorder, channel, emulated)
        if spec.setup.drafter:
            patches.watch_drafter(self.recorder, self._adopt_drafter)
        backend = None if spec.setup.recurrent else spec.backend
        self.config = vllm_config(spec.setup, backend, spec.graphs, emulated)
        if not emulated:
            sleep_while_waiting()
        with patches.imports_stay_frozen():
            self.core: Any = EngineCore(self.config, Executor.get_class(self.config), False)
        self.runner: Any = self.recorder.runner
        torch.accelerator.synchronize()

    def enter(self, during: str) -> None:
        again = ", repeated eagerly" if self.recorder.eager_only else ""
        self.channel.enter(during + again, "crash")

    def stall(self) -> None:
        """Keeps this step's uploads pending while the host goes on to prepare the next."""
        if self._stalls and not self.recorder.eager_only:
            torch.cuda._sleep(_STALL_CYCLES)

    def evidence(self, label: str, step: Step, role: Role = "target") -> StepEvidence | None:
        """An eager repeat leaves none."""
        return None if self.recorder.eager_only else self.recorder.evidence(label, step, role)

    def testify(self, label: str, step: Step, role: Role = "target") -> None:
        if evidence := self.evidence(label, step, role):
            self.channel.send(evidence)

    def _adopt_drafter(self, speculator: Any) -> None:
        self.drafter = Drafter(speculator)
