"""Attaches a watcher to the worker of this process, if the process gets one."""

import atexit
import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cgcheck.core.errors import BrokenRun
from cgcheck.core.live import Watcher
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.hooks.startup import missing_internals

if TYPE_CHECKING:
    from cgcheck.engine.observe.live.recorder import LiveRecorder

_SECONDS_BETWEEN_LOOKS = 0.1
_PAUSE_FOR_A_SECOND_S_WORK = 200
"""Listing the allocator's blocks holds up the worker, and may take half a percent of its time."""


def attach(new_watcher: Callable[[], Watcher]) -> None:
    """Imports the runner only in a worker, since that could start CUDA in vLLM's frontend."""

    def started(_: None, wrapper: Any) -> None:
        watcher = new_watcher()
        try:
            _watch(wrapper.worker, watcher)
        except Exception as error:
            watcher.turned_off(str(error) if isinstance(error, BrokenRun) else repr(error))

    hooks.INIT_DEVICE.after(started)


def _watch(worker: Any, watcher: Watcher) -> None:
    import torch
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from cgcheck.engine.observe import patches
    from cgcheck.engine.observe.live.facts import live_facts
    from cgcheck.engine.observe.live.recorder import LiveRecorder

    emulated = type(current_platform).__module__.startswith("cgcheck.")
    if not (emulated or current_platform.is_cuda()):
        raise BrokenRun("it reads only CUDA's graphs")
    if not isinstance(runner := worker.model_runner, GPUModelRunner):
        raise BrokenRun("it needs vLLM's V2 runner, which VLLM_USE_V2_MODEL_RUNNER=1 turns on")
    if missing := missing_internals(driven=False):
        raise BrokenRun(missing)
    recorder = LiveRecorder(watcher, patches.allocator(emulated), pinned=not emulated)
    guarded, ended = recorder.guarded, threading.Event()

    def loaded(*_: Any) -> None:
        patches.watch_runner(recorder, runner, emulated)
        prepared = guarded(lambda batch, *_: recorder.batch_prepared(runner.req_states, batch))
        hooks.PREPARE_ATTN.before(prepared, on=runner.model_state)

    def captured(*_: Any) -> None:
        recorder.captured_all(live_facts(runner, emulated))

    def warmed_up(*_: Any) -> None:
        captured()  # An eager engine has had no capture.
        if not recorder.serves:
            recorder.serves = True
            look = guarded(functools.partial(_keep_looking, recorder, watcher, ended))
            threading.Thread(target=look, name="cgcheck watch", daemon=True).start()

    def end() -> None:
        ended.set()
        recorder.look_at_rows()
        watcher.save(now=True)
        recorder.off = True

    patches.watch_process(recorder, emulated)
    hooks.LOAD_MODEL.after(guarded(loaded), on=runner)
    hooks.CAPTURE_MODEL.after(guarded(captured), on=runner)
    hooks.WARM_UP.after(guarded(warmed_up), on=worker)
    hooks.EXECUTE_MODEL.after(guarded(lambda *_: recorder.step_launched()), on=runner)
    hooks.SAMPLE.before(guarded(lambda rows, batch, *_: recorder.sampling(rows, batch)), on=runner)
    for module in (torch.cuda, torch.accelerator):
        hooks.EMPTY_CACHE.after(guarded(lambda *_: recorder.cache_emptied()), on=module)
    hooks.SHUTDOWN.before(guarded(end), on=worker)
    atexit.register(guarded(end))


def _keep_looking(recorder: "LiveRecorder", watcher: Watcher, ended: threading.Event) -> None:
    due, looked, seen = 0.0, 0, 0
    while not (ended.wait(_SECONDS_BETWEEN_LOOKS) or recorder.off):
        recorder.look_at_rows()
        pauses, seen = seen == recorder.steps, recorder.steps
        if looked != seen and (pauses or time.monotonic() >= due):
            looked, began = seen, time.thread_time()  # A wait for the GIL holds nobody up.
            recorder.look_for_frees()
            due = time.monotonic() + _PAUSE_FOR_A_SECOND_S_WORK * (time.thread_time() - began)
        watcher.save(now=False)
