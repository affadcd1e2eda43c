"""What the fork server calls. This module imports nothing heavy until the environment is set."""

import contextlib
import gc
import importlib
import os
import runpy
import sys
from collections.abc import Iterator
from typing import Any

from cgcheck.core.overrides import VARIABLES
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.hooks.startup import missing_internals
from cgcheck.process.channel import Channel
from cgcheck.process.kept_import import KeptImport
from cgcheck.process.messages import Job

_ENVIRONMENT = {
    # Before vLLM 0.33, attention stays out of breakable graphs only if they are on at the import.
    **{name: value for name, (value, _) in VARIABLES.items()},
    # No network, but for the kernels that vLLM itself would fetch.
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # The workers already take a core each, and thread pools do not survive a fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TQDM_DISABLE": "1",
    "VLLM_LOGGING_COLOR": "0",
}
# vLLM keeps Triton without a driver only if the list of devices is empty.
_EMULATION = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
_EMULATION |= {"FLASHINFER_NO_DOWNLOAD": "1", "VLLM_HAS_FLASHINFER_CUBIN": "1"}


def preload(emulated: bool) -> None:
    gc.disable()  # The imports make a million objects and little garbage.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ.update(_ENVIRONMENT | (_EMULATION if emulated else {}))
    with _hidden("sklearn"):  # Transformers would import it, pandas and more, for nothing.
        if emulated:
            with _hidden("ml_dtypes"):  # It takes a second, and only compiled kernels use it.
                importlib.import_module("cgcheck.engine.emulation.patches").install()
        if missing := missing_internals(driven=True):
            sys.exit(missing)
    importlib.import_module("cgcheck.engine.tasks")
    # Whether NVIDIA's server answers picks kernels. vLLM keeps the answer, so all engines agree.
    importlib.import_module("vllm.utils.flashinfer").has_nvidia_artifactory()
    # Most models bring these in. Their own modules are left to the engines: some start CUDA.
    for package in ("openai", "compressed_tensors"):
        with contextlib.suppress(ImportError):
            importlib.import_module(package)
    # Transformers compiles a table of patterns for all its models as it loads the first.
    with contextlib.suppress(ImportError, AttributeError):
        renames = importlib.import_module("transformers.conversion_mapping")
        renames.get_checkpoint_conversion_mapping("llama")
    # A child that collects garbage would walk all that is imported each time.
    gc.freeze()
    gc.enable()


def emulate_plain_vllm() -> None:
    """For an engine that vLLM itself drives."""
    preload(emulated=True)
    from cgcheck.engine.drive.patches import skip_kernel_warm_up
    from cgcheck.engine.emulation.patches import forwards_skip_their_kernels

    skip_kernel_warm_up()
    # Not around the engine's whole start: workers that it forks would skip them for ever.
    for hook in (hooks.PROFILE_RUN, hooks.WARM_UP):
        hook.replace(forwards_skip_their_kernels()(hook.original()))
    hooks.DUMMY_SAMPLER.returns(None)


def run_emulated() -> None:
    """Runs the script that is the first argument on the emulated platform."""
    sys.argv, _ = KeptImport("a script").run(emulate_plain_vllm, sys.argv[1:])
    with hooks.GC_UNFREEZE.returns(None):
        runpy.run_path(sys.argv[0], run_name="__main__")


def prepare_forks() -> None:
    """Each engine would hash Triton and PyTorch, for most of a second."""
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()
        importlib.import_module("torch._inductor.codecache").torch_key()


def serve(job: Job, channel: Channel) -> None:
    from cgcheck.engine.tasks import run_task

    run_task(job, channel)


@contextlib.contextmanager
def _hidden(package: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    modules.setdefault(package, None)
    try:
        yield
    finally:
        if modules[package] is None:
            del modules[package]
