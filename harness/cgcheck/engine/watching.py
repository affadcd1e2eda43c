"""What vLLM's plugin calls. It imports nothing heavy, as that could start CUDA in the frontend."""

import importlib
from collections.abc import Callable
from typing import Any

from cgcheck.core.errors import BrokenRun
from cgcheck.core.live import Outputs, Watcher
from cgcheck.core.watching import FOLDER, OUTPUTS
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.hooks.lookup import exists
from cgcheck.engine.hooks.startup import missing_internals

_RAY = "vllm.ray.ray_env"


def attach(new_watcher: Callable[[], Watcher], outputs: Outputs) -> None:
    """Attaches a watcher to the worker of this process, if the process gets one."""

    def started(_: None, wrapper: Any) -> None:
        watcher = new_watcher()
        try:
            emulated = _check(wrapper.worker, outputs)
            from cgcheck.engine.live_worker import LiveWorker

            LiveWorker(wrapper.worker, watcher, outputs, emulated).attach()
        except Exception as error:
            watcher.turned_off(str(error) if isinstance(error, BrokenRun) else repr(error))

    hooks.INIT_DEVICE.after(started)
    if exists(_RAY, "DEFAULT_EXTRA_ENV_VARS"):  # Ray's actors inherit only these, and vLLM's own.
        importlib.import_module(_RAY).DEFAULT_EXTRA_ENV_VARS.update((FOLDER, OUTPUTS))


def _check(worker: Any, outputs: Outputs) -> bool:
    """Refuses a worker that cannot be watched, and says whether it is emulated."""
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    emulated = type(current_platform).__module__.startswith("cgcheck.")
    if not (emulated or current_platform.is_cuda()):
        raise BrokenRun("it reads only CUDA's graphs")
    if not isinstance(worker.model_runner, GPUModelRunner):
        raise BrokenRun("it needs vLLM's V2 runner, which VLLM_USE_V2_MODEL_RUNNER=1 turns on")
    if missing := missing_internals(driven=False, rerun=bool(outputs.every)):
        raise BrokenRun(missing)
    return emulated
