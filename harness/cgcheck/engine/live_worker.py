"""Hooks the observer, and perhaps the reruns, into a worker that serves real requests."""

import atexit
import functools
import threading
import time
from typing import Any

import torch
from msgspec.structs import replace

from cgcheck.core.errors import BrokenRun
from cgcheck.core.finding import Kind
from cgcheck.core.live import LiveFacts, Outputs, Watcher
from cgcheck.engine.exceptions import raised
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect.live import peers
from cgcheck.engine.inspect.live.inspector import LiveInspector
from cgcheck.engine.observe import patches
from cgcheck.engine.observe.live.facts import live_facts
from cgcheck.engine.observe.live.recorder import LiveRecorder
from cgcheck.engine.observe.live.serving import ServingObserver

_SECONDS_BETWEEN_LOOKS = 0.1
_PAUSE_FOR_A_SECOND_S_WORK = 200
"""Listing the allocator's blocks holds up the worker, and may take half a percent of its time."""


class LiveWorker:
    def __init__(self, worker: Any, watcher: Watcher, outputs: Outputs, emulated: bool) -> None:
        self._worker, self._runner, self._watcher = worker, worker.model_runner, watcher
        self._outputs, self._emulated, self._ended = outputs, emulated, threading.Event()
        self._recorder = LiveRecorder(watcher, patches.allocator(emulated), pinned=not emulated)
        self._serving: ServingObserver | None = None
        self._inspector: LiveInspector | None = None
        self._blamed: Kind | None = None

    def attach(self) -> None:
        recorder, runner, guarded = self._recorder, self._runner, self._recorder.guarded
        patches.watch_process(recorder, self._emulated)
        hooks.LOAD_MODEL.after(guarded(self._loaded), on=runner)
        hooks.CAPTURE_ALL.around(self._capture_own)
        hooks.CAPTURE_MODEL.after(guarded(self._captured), on=runner)
        hooks.WARM_UP.after(guarded(self._warmed_up), on=self._worker)
        hooks.EXECUTE_MODEL.after(guarded(lambda *_: recorder.step_launched()), on=runner)
        hooks.SAMPLE.before(guarded(lambda *args: recorder.sampling(*args[:2])), on=runner)
        if runner.model_config.runner_type == "pooling":
            hooks.POOL.before(guarded(lambda: recorder.pooling(runner.execute_model_state)), runner)
        for module in (torch.cuda, torch.accelerator):
            hooks.EMPTY_CACHE.after(guarded(lambda *_: recorder.cache_emptied()), on=module)
        hooks.SHUTDOWN.before(guarded(self._end), on=self._worker)
        atexit.register(guarded(self._end))
        if self._outputs.thorough:
            self._serving = ServingObserver(runner, recorder, self._watcher)
            hooks.CAPTURE_MODEL.around(functools.partial(self._blaming, "capture-failed"), runner)
            for hook in (hooks.EXECUTE_MODEL, hooks.SAMPLE_TOKENS):
                hook.around(functools.partial(self._blaming, "crash"), on=runner)
        if self._outputs.every:
            hooks.WARM_UP.after(self._start_reruns, on=self._worker)
            peers.announce(str(self._outputs))

    def _loaded(self, *_: Any) -> None:
        recorder, runner = self._recorder, self._runner
        recorder.runner = runner
        patches.watch_runner(recorder, runner, self._emulated)
        prepared = recorder.guarded(lambda b, *_: recorder.batch_prepared(runner.req_states, b))
        hooks.PREPARE_ATTN.before(prepared, on=runner.model_state)

    def _capture_own(self, capture: Any, *args: Any, **kwargs: Any) -> Any:
        self._recorder.in_own_capture = True
        try:
            return capture(*args, **kwargs)
        finally:
            self._recorder.in_own_capture = False

    def _facts(self) -> LiveFacts:
        facts = live_facts(self._runner, self._emulated)
        facts = replace(facts, serving=self._serving.serving()) if self._serving else facts
        return replace(facts, other_graphs=self._recorder.other_graphs)

    def _captured(self, *_: Any) -> None:
        self._recorder.captured_all(self._facts())

    def _warmed_up(self, *_: Any) -> None:
        self._captured()  # An eager engine has had no capture.
        if not self._recorder.serves:
            self._recorder.serves = True
            look = self._recorder.guarded(self._keep_looking)
            threading.Thread(target=look, name="cgcheck watch", daemon=True).start()

    def _start_reruns(self, *_: Any) -> None:
        """Also on a rank that has turned itself off, whose peers will ask for its vote."""
        try:
            if not peers.all_have_announced(str(self._outputs)):
                raise BrokenRun("not all ranks were told to rerun the same steps")
            self._inspector = self._inspector or LiveInspector(
                self._runner, self._recorder, self._watcher, self._outputs
            )
        except Exception as error:
            self._recorder.turn_off(error)

    def _blaming(self, kind: Kind, call: Any, *args: Any, **kwargs: Any) -> Any:
        """It waits for a step, so that a kernel's fault is not taken for one of a rerun."""
        if has_backends := hasattr(self._runner, "attn_groups"):
            self._recorder.guarded(self._take_the_blame)(kind)
        try:
            result = call(*args, **kwargs)
            if self._recorder.serves:
                self._runner.main_stream.synchronize()
            return result
        except Exception as error:
            if (found := raised(error)).exception and has_backends:
                if not self._recorder.facts:
                    self._recorder.guarded(self._captured)()
                self._watcher.stopped(kind, found.cause, self._recorder.batch)
            raise

    def _take_the_blame(self, kind: Kind) -> None:
        """A worker that dies can no longer say what it was running, so it does that first."""
        if kind == "capture-failed":
            self._watcher.started(self._facts())
        if kind != self._blamed:
            self._blamed = kind
            self._watcher.may_die_of(kind)

    def _end(self) -> None:
        self._ended.set()
        self._recorder.look_at_rows()
        self._watcher.save(now=True)
        self._recorder.off = True

    def _keep_looking(self) -> None:
        recorder, due, looked, seen = self._recorder, 0.0, 0, 0
        while not (self._ended.wait(_SECONDS_BETWEEN_LOOKS) or recorder.off):
            recorder.look_at_rows()
            pauses, seen = seen == recorder.steps, recorder.steps
            if looked != seen and (pauses or time.monotonic() >= due):
                looked, began = seen, time.thread_time()  # A wait for the GIL holds nobody up.
                recorder.look_for_frees()
                due = time.monotonic() + _PAUSE_FOR_A_SECOND_S_WORK * (time.thread_time() - began)
            self._watcher.save(now=False)
