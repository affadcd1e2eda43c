"""Which kernels vLLM offers on this machine, and which kernels and compiler an engine took."""

import functools
import importlib
import itertools
import traceback
from collections.abc import Iterator
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils import flashinfer

from cgcheck.core.errors import BrokenRun
from cgcheck.core.spec import Compiler, Kernel
from cgcheck.engine.hooks.lookup import exists

VLLM_COMPILE = 3
_BACKENDS = "vllm.v1.attention.backends"
_CHOICES = {
    f"{_BACKENDS}.flash_attn:FlashAttentionImpl": "vllm_flash_attn_version",
    f"{_BACKENDS}.turboquant_attn:TurboQuantAttentionImpl": "fa_version",
    f"{_BACKENDS}.flashinfer:FlashInferMetadataBuilder": "flashinfer_trtllm_api_decode_kernel",
}
"""The classes that choose a kernel, and the attribute in which each keeps its choice."""


def kernels_taken(runner: Any) -> tuple[str, ...]:
    """As the layers and the metadata builders of an engine have chosen them."""
    layers = runner.compilation_config.static_forward_context.values()
    owners = [layer.impl for layer in layers if hasattr(layer, "impl")]
    owners += [b for group in itertools.chain(*runner.attn_groups) for b in group.metadata_builders]
    choices = filter(None, (choice for owner in owners for choice in _choices(owner)))
    names = {f"FA{choice}" if isinstance(choice, int) else choice.name for choice in choices}
    return (*sorted(names), *_of_the_gpu())


def compiler_of(config: Any) -> Compiler:
    if config.compilation_config.mode != VLLM_COMPILE:
        return "none"
    return "eager" if config.compilation_config.backend == "eager" else "inductor"


def kernels_offered(config: Any) -> tuple[Kernel, ...]:
    """Those that a setup may ask for, before it has an engine."""
    model, parallel = config.model_config, config.parallel_config
    if not current_platform.is_cuda() or model.is_attention_free:
        return ()
    heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    with set_current_vllm_config(config):
        trtllm = all(heads) and flashinfer.can_use_trtllm_attention(*heads)
    return (_of_trtllm(), *_of_the_gpu()) if trtllm else _of_the_gpu()


def why_not(kernel: Kernel) -> str:
    if kernel == _of_trtllm() and not flashinfer.has_nvidia_artifactory():
        return (
            f"vLLM takes {kernel} only if FlashInfer's cubins are installed or can be downloaded; "
            "run `vllm download-kernels`"
        )
    return f"vLLM does not take {kernel} kernels here"


@functools.cache
def can_build_experts_kernel() -> bool:
    """vLLM's first choice for experts is FlashInfer's, which needs headers from NVIDIA's server."""
    if not flashinfer.has_nvidia_artifactory():
        return False
    try:
        importlib.import_module("flashinfer.jit.moe_utils").gen_moe_utils_module()
    except (ImportError, RuntimeError, AssertionError, OSError, ValueError):
        traceback.print_exc()
        return False
    return True


def _choices(owner: Any) -> Iterator[Any]:
    """A subclass with a constructor of its own may make no choice."""
    for cls in type(owner).__mro__:
        if name := _CHOICES.get(place := f"{cls.__module__}:{cls.__qualname__}"):
            if not exists(place, name):
                raise BrokenRun(f"this vLLM has no {cls.__name__}.{name}, which cgcheck relies on")
            yield getattr(owner, name, None)


def _of_the_gpu() -> tuple[Kernel, ...]:
    return ("FP8",) if current_platform.is_cuda() and current_platform.supports_fp8() else ()


def _of_trtllm() -> Kernel:
    """One option stands for both."""
    return "TRTLLM_GEN" if current_platform.is_device_capability_family(100) else "XQA"
