"""Picks the steps of a live worker that are rerun, and has all peers agree on each.

It goes on counting and voting after watch has turned itself off, since its peers wait for it.
"""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import model_runner

from cgcheck.core.live import TOO_NOISY, LiveBatch, Outputs, Watcher
from cgcheck.core.step import Role
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect import patches
from cgcheck.engine.inspect.live.caches import Caches
from cgcheck.engine.inspect.live.comparisons import Comparisons
from cgcheck.engine.inspect.live.drafts import RepeatedDrafts
from cgcheck.engine.inspect.live.peers import Peers
from cgcheck.engine.inspect.live.safety import why_not_this_server, why_not_this_step
from cgcheck.engine.inspect.live.samples import Samples
from cgcheck.engine.inspect.live.step import RepeatedStep, Start
from cgcheck.engine.inspect.model_inputs import ModelInputs
from cgcheck.engine.inspect.proposal import Proposal
from cgcheck.engine.inspect.recompiles import beyond_the_recompile_limit
from cgcheck.engine.kernels import compiler_of
from cgcheck.engine.observe.live.recorder import LiveRecorder
from cgcheck.engine.observe.patches import drafter_modules

_NO_ROOM = "the GPU had no room for a copy of the recurrent state"
_PEER = "another rank could not"
_STEPS_FOR_EACH_UNCOMPILED, _MOST_UNCOMPILED_TOKENS = 16, 2048
"""Without torch.compile a forward is slow, and takes more memory than vLLM has kept for it."""
_OBJECTIONS = (ValueError, AssertionError, RuntimeError, torch.OutOfMemoryError)
"""Their other subclasses are for faults of the GPU and failed compilations."""


class LiveInspector:
    def __init__(
        self, runner: Any, recorder: LiveRecorder, watcher: Watcher, outputs: Outputs
    ) -> None:
        """Comes after the warm-up, so that all peers count the same steps."""
        self._runner, self._recorder, self._watcher = runner, recorder, watcher
        self._outputs, self._peers, self._caches = outputs, Peers(), Caches(runner)
        self._compare, self._samples = (
            Comparisons(runner, watcher, self._peers, self._caches),
            Samples(),
        )
        self._never = why_not_this_server(runner, outputs.thorough)
        self._is_compiled = compiler_of(runner.vllm_config) != "none"
        self._descriptor: Any = None
        self._inputs: ModelInputs | None = None
        self._start: Start | None = None
        self._proposal: Proposal | None = None
        self._steps, self._why_not = 0, ""
        self._due = self._drafts_due = self._encodes = False
        hooks.DISPATCH.after(self._dispatched, on=model_runner)
        patches.before_forward(runner, self._prepared)
        hooks.PRE_FORWARD.after(self._before_forward, on=runner.kv_connector)
        hooks.EXECUTE_MODEL.after(self._after_forward, on=runner)
        if drafter_modules(runner.speculator):
            hooks.PROPOSE.around(self._propose, on=runner.speculator)

    def _dispatched(self, found: Any, *_: Any) -> None:
        self._descriptor, self._drafts_due = found[0], False

    def _prepared(self, inputs: ModelInputs) -> None:
        counts = self._outputs.thorough or self._descriptor.cg_mode != CUDAGraphMode.NONE
        self._due = counts and self._steps % self._outputs.every == 0
        self._steps += counts
        self._inputs = inputs if self._due else None

    def _before_forward(self, _: None, scheduled: Any, *args: Any) -> None:
        if self._inputs:
            self._encodes = bool(scheduled.scheduled_encoder_inputs)
            self._why_not = self._never or why_not_this_step(scheduled, self._descriptor)
            if not self._why_not:
                self._recorder.guarded(self._keep_the_start)(self._inputs)

    def _keep_the_start(self, inputs: ModelInputs) -> None:
        inputs.keep()
        self._start = self._saved(inputs.batch, of_drafter=False)

    def _saved(self, batch: Any, of_drafter: bool) -> Start | None:
        real = self._recorder.batch and self._recorder.batch.names
        state = self._caches.save(batch if real else None, of_drafter, self._outputs.thorough)
        self._why_not = "" if state else _NO_ROOM
        return Start(state, self._runner.device) if state else None

    def _after_forward(self, sent: Any, *_: Any) -> None:
        if not self._due:
            return
        inputs, start, self._inputs, self._start = self._inputs, self._start, None, None
        self._due, batch = False, self._recorder.batch
        if self._agree(batch, start) and batch and inputs and start:
            self._recorder.guarded(self._rerun)(batch, inputs, start, sent)
            self._drafts_due = True
            self._never = TOO_NOISY if self._compare.reruns_diverge else self._never

    def _agree(self, batch: LiveBatch | None, start: Start | None) -> bool:
        (refused,) = self._peers.any(self._recorder.off or not (batch and start))
        if refused and batch and not self._recorder.off:
            self._watcher.skipped(batch, self._why_not or _PEER)
        return not refused

    @torch.inference_mode()
    def _rerun(self, batch: LiveBatch, inputs: ModelInputs, start: Start, sent: Any) -> None:
        step = RepeatedStep(self._runner, self._descriptor, inputs, start, sent, bool(batch.names))
        with self._unobserved(), step.leaving_no_trace(), self._minding_objections(batch):
            if self._outputs.thorough:
                self._compare_thoroughly(batch, step)
            elif batch.dispatched != "eager":
                self._compare.without_the_graph(batch, step)

    def _compare_thoroughly(self, batch: LiveBatch, step: RepeatedStep) -> None:
        matches = self._samples.follow(batch, step)
        alone, large, encodes = self._peers.any(
            matches, batch.padded_tokens > _MOST_UNCOMPILED_TOKENS, self._encodes
        )
        step.may_run_uncompiled = not (self._is_compiled and large)
        graphed = batch.dispatched != "eager"
        eager = self._compare.without_the_graph(batch, step) if graphed else step.first
        # vLLM compiles a step without images or audio, and never checks that others take its path.
        due = encodes or self._steps % _STEPS_FOR_EACH_UNCOMPILED == 1
        if self._is_compiled and not large and due:
            self._compare.without_the_compiler(batch, step, eager)
        if alone:
            self._compare.with_requests_alone(batch, step, eager, matches)

    def _propose(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._drafts_due:
            return original(*args, **kwargs)
        self._drafts_due, batch = False, self._recorder.batch
        self._recorder.guarded(self._keep_the_proposal)(original, args, kwargs)
        proposal, start, self._proposal, self._start = self._proposal, self._start, None, None
        drafts = original(*args, **kwargs)
        passes = [each for role, each in self._recorder.passes.items() if role != "target"]
        (graphed,) = self._peers.any(any(each.replayed for each in passes))
        if graphed and self._agree(batch, start) and batch and proposal and start:
            self._recorder.guarded(self._redraft)(batch, proposal, start, drafts)
        return drafts

    def _keep_the_proposal(self, propose: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._proposal = Proposal(self._runner, propose, args, kwargs)
        self._start = self._saved(self._proposal.batch, of_drafter=True)

    def _redraft(
        self, batch: LiveBatch, proposal: Proposal, start: Start, drafts: torch.Tensor
    ) -> None:
        """vLLM ignores the drafts of a request that samples nothing, and those past the end."""
        requests, count = drafts.shape
        room = self._runner.speculator.max_model_len - proposal.batch.seq_lens[:requests]
        wanted = (proposal.sampled[:requests] > 0) & (room > count) & bool(batch.names)
        first, *later = (role for role in self._recorder.passes if role != "target")
        roles: list[Role] = [first, *[(*later, first)[0]] * (count - 1)]
        repeated = RepeatedDrafts(self._runner, proposal, start, drafts, wanted)
        with self._unobserved():
            try:
                with self._minding_objections(batch):
                    self._compare.without_the_drafter_s_graphs(batch, repeated, roles)
            finally:
                repeated.finish(drafts)

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        with self._recorder.looking_away(), beyond_the_recompile_limit():
            yield

    @contextlib.contextmanager
    def _minding_objections(self, batch: LiveBatch) -> Iterator[None]:
        """A backend may refuse metadata that a server only ever gives to a graph.

        Its message could hold a token, so only the place is kept.
        """
        try:
            yield
        except _OBJECTIONS as error:
            if type(error) not in _OBJECTIONS:
                raise
            if self._outputs.thorough:
                traceback.print_exc()
            place = traceback.extract_tb(error.__traceback__)[-1].name
            self._watcher.skipped(batch, f"the rerun raised {type(error).__name__} in {place}")
