"""Which of its alternative kernels vLLM takes on this machine."""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils import flashinfer
from vllm.v1.attention.backends import fa_utils

from harness.core.spec import Kernel

_FLASH_ATTENTION: dict[int | None, Kernel] = {2: "FA2", 3: "FA3", 4: "FA4"}


def kernels_of(config: Any) -> tuple[Kernel, ...]:
    """Those that a backend would run, if it has them."""
    model, parallel = config.model_config, config.parallel_config
    if not current_platform.is_cuda() or model.is_attention_free:
        return ()
    heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    with set_current_vllm_config(config):
        version = fa_utils.get_flash_attn_version(head_size=model.get_head_size())
        found = [_FLASH_ATTENTION[version]] if version in _FLASH_ATTENTION else []
        if all(heads) and flashinfer.can_use_trtllm_attention(*heads):
            found.append(_of_trtllm())
    if current_platform.supports_fp8():
        found.append("FP8")
    return tuple(found)


def why_not(kernel: Kernel) -> str:
    if kernel == _of_trtllm() and not flashinfer.has_nvidia_artifactory():
        return (
            f"vLLM takes {kernel} only if FlashInfer's cubins are installed or can be downloaded; "
            "run `vllm download-kernels`"
        )
    return f"vLLM does not take {kernel} kernels here"


def _of_trtllm() -> Kernel:
    """One option stands for both."""
    return "TRTLLM_GEN" if current_platform.is_device_capability_family(100) else "XQA"
