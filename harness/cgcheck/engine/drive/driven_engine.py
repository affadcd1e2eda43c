"""vLLM's engine, started so that cgcheck can choose its batches and its tokens."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import SETTING_UP, StepEvidence
from cgcheck.core.spec import ForcedMode, Setup
from cgcheck.core.step import Query, Step, StepId
from cgcheck.engine.drive import patches
from cgcheck.engine.drive.checkpoints import Checkpoints, Pauses
from cgcheck.engine.drive.connector import Connector
from cgcheck.engine.drive.drafter import Drafter
from cgcheck.engine.drive.kv_scales import set_kv_scales
from cgcheck.engine.drive.tower import drive_the_tower
from cgcheck.engine.drive.verification import AdmittedDrafts
from cgcheck.engine.drive.waiting import Downloads, hold_the_stream, sleep_while_waiting
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect.layer_outputs import Taps
from cgcheck.engine.observe.patches import observe
from cgcheck.engine.stages import let_stages_send
from cgcheck.process.channel import Channel
from cgcheck.process.messages import Repeated
from cgcheck.scenarios.placement import placement
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.schedule import ScheduledStep
from cgcheck.scenarios.tokens import Tokens

_STALL_SECONDS = 0.025
"""In these the host prepares several steps."""
Purpose = Literal["step", "audit", "eager repeat", "solo"]


class Output(NamedTuple):
    """The hidden states of real tokens, in the order of `spans`."""

    step: StepId
    spans: Sequence[Query]
    rows: torch.Tensor


class DrivenEngine:
    def __init__(
        self,
        setup: Setup,
        config: Any,
        checkpoints: Checkpoints,
        channel: Channel,
        emulated: bool,
        tapped: bool = False,
    ) -> None:
        """If it is `tapped`, even its graphs keep each layer's output."""
        self.setup, self.checkpoints, self.channel = setup, checkpoints, channel
        self.data_rank = setup.ranks.data_rank(channel.rank.number)
        self.downloads = Downloads()
        self.recorder = observe(emulated)
        self.drafter: Drafter | None = None
        self.admitted: AdmittedDrafts | None = None
        self.purpose: Purpose = "step"
        self.forced: ForcedMode | None = None
        self.taps: Taps | None = None
        self._stalls = not emulated
        patches.install(setup, channel, self._take_over)
        if setup.tower:
            drive_the_tower(setup, self.recorder, lambda: self.eager_only or self.forced == "eager")
        if tapped:
            patches.once_loaded(self._tap)
        if not emulated:
            sleep_while_waiting()
        with patches.imports_stay_frozen(), _warming_up(emulated):
            self.core: Any = EngineCore(config, Executor.get_class(config), False)
        self.runner: Any = self.recorder.runner
        let_stages_send(config)
        self.connector: Connector | None = None
        if setup.has_connector:
            self.connector = Connector(self.core.scheduler, self.runner, channel)
        self.pool: Callable[[], object] | None = None
        if setup.kind.pooling:  # The worker would pool at once, and end the step before its reruns.
            self.pool = hooks.POOL.original(on=self.runner)
            hooks.POOL.returns(None, on=self.runner)
        self.pauses = Pauses(self.core, self.runner, checkpoints)
        torch.accelerator.synchronize()

    @property
    def eager_only(self) -> bool:
        return self.purpose in ("eager repeat", "solo")

    def begin(self, purpose: Purpose) -> None:
        """Comes before each pass through a scenario."""
        self.purpose = purpose
        self.recorder.follows_addresses = not self.eager_only
        if purpose != "solo":  # It repeats the last step's requests, with that step's weights.
            self.pauses.start_over()

    def own_part(self, scenario: Scenario) -> Callable[[ScheduledStep], ScheduledStep]:
        """Picks this rank's batch from a step. For the solo truth, all ranks run all of it."""
        ranks = self.setup.ranks
        if ranks.data == 1 or self.purpose == "solo":
            return lambda whole: whole
        homes = placement(scenario, ranks.data)
        return lambda whole: whole.split(homes, ranks.data)[self.data_rank]

    def judged_rows(
        self, hidden_states: torch.Tensor | None, batch: Sequence[Query], order: Sequence[Query]
    ) -> tuple[list[Query], torch.Tensor]:
        """Of a `batch` in the runner's order. Each pipeline stage gets those of the last."""
        spans, rows = list(map(self.setup.judged, order)), None
        if hidden_states is not None:
            counts = [query.count for query in batch]
            parts = dict(zip(batch, hidden_states[: sum(counts)].split(counts), strict=True))
            pairs = zip(order, spans, strict=True)
            rows = torch.cat([parts[q][s.start - q.start : s.end - q.start] for q, s in pairs])
        if self.setup.ranks.pipeline > 1:
            own = None if rows is None else rows.float().cpu().numpy()
            last = torch.from_numpy(self.channel.gather("the last stage's rows", own)[-1])
            rows = last.to(self.runner.device) if rows is None else rows
        assert rows is not None
        return spans, rows

    def enter(self, step_id: StepId, step: Step | None = None) -> None:
        text = f": {step.text[:100]}" if step else ""
        if self.purpose == "solo":  # Its steps are not the case's.
            self.channel.enter("solo", f"an eager step of the solo truth{text}")
        elif self.purpose == "audit":
            self.channel.enter("rerun", f"{step_id.label}{text}, audited", step_id)
        else:
            again = ", repeated eagerly" if self.eager_only else ""
            self.channel.enter(self.purpose, f"{step_id.label}{text}{again}", step_id)

    def run_idle_step(self, tokens: Tokens, launched: Callable[[], None] = lambda: None) -> None:
        """Makes vLLM's dummy run, and calls `launched` between its forward and its drafter."""
        runner = self.runner

        def after_the_forward(*_: Any) -> None:
            if self.drafter:  # The runner may skip the drafts, if no rank has a use for them.
                drafts = runner.execute_model_state.num_spec_tokens_to_schedule
                self.drafter.prepare((), tokens, set(), drafts)
            launched()

        with hooks.EXECUTE_MODEL.after(after_the_forward, on=runner):
            self.core.model_executor.execute_dummy_batch()

    def stall(self) -> None:
        """Keeps this step's uploads pending while the host goes on to prepare the next."""
        if self._stalls and self.purpose == "step":
            hold_the_stream(_STALL_SECONDS)

    def send_evidence(self, evidence: StepEvidence) -> None:
        """Of an eager step, all that matters is whether it was one."""
        if self.purpose == "step":
            self.channel.send(evidence)
        elif self.purpose == "eager repeat":
            self.channel.send(Repeated(evidence.id, evidence.replayed))
        elif evidence.replayed and self.eager_only:
            raise BrokenRun("it replayed a graph, so it is no truth")

    def _tap(self, runner: Any) -> None:
        self.taps = Taps.of_runner(runner, runner.scheduler_config.max_num_batched_tokens)

    def _take_over(self, runner: Any) -> None:
        self.channel.enter("start", SETTING_UP)
        patches.force_modes(runner, lambda: "eager" if self.eager_only else self.forced)
        set_kv_scales(runner)
        if self.setup.drafter:
            self.drafter = Drafter(runner)
        if self.setup.verifies_adaptively:
            self.admitted = AdmittedDrafts(runner)


def _warming_up(emulated: bool) -> contextlib.AbstractContextManager[None]:
    if not emulated:
        return contextlib.nullcontext()
    from cgcheck.engine.emulation.patches import forwards_skip_their_kernels

    return forwards_skip_their_kernels()
