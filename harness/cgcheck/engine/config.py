"""Turns a setup into vLLM's configuration."""

import os
import sys
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from cgcheck.core.errors import BrokenRun
from cgcheck.core.features import why_unchecked
from cgcheck.core.secrets import revealed
from cgcheck.core.spec import DRAFT_MODEL, EngineSpec, GraphConfig, Setup, merged
from cgcheck.engine import older_vllm
from cgcheck.engine.kernels import VLLM_COMPILE
from cgcheck.engine.models.folders import config_folder, model_folder
from cgcheck.engine.models.loading import DRAWN, model_arguments
from cgcheck.engine.ranks import rank_arguments

BREAKABLE = "VLLM_USE_BREAKABLE_CUDAGRAPH"
_INVARIANT_BY_THE_USER = envs.VLLM_BATCH_INVARIANT


def vllm_config(setup: Setup, backend: str | None, graphs: GraphConfig, emulated: bool) -> Any:
    return config_of(engine_arguments(setup, backend, graphs, emulated), setup)


def config_of(arguments: dict[str, Any], setup: Setup) -> Any:
    """vLLM gives up its extensible KV cache if it sees a stated size as it makes the config."""
    stated = revealed(arguments) | ({"kv_cache_memory_bytes": None} if setup.defaults else {})
    config = EngineArgs(**stated).create_engine_config()
    config.cache_config.kv_cache_memory_bytes = arguments["kv_cache_memory_bytes"]
    return config


def named_backend(spec: EngineSpec) -> str | None:
    return None if spec.setup.recurrent or spec.unnamed else spec.backend


def engine_arguments(
    setup: Setup, backend: str | None, graphs: GraphConfig, emulated: bool
) -> dict[str, Any]:
    """It also sets the variables that go with them. `core/overrides.py` has the reasons."""
    if emulated and (
        setup.dtype == "bfloat16" or "fp8" in str(setup.options.get("kv_cache_dtype"))
    ):
        raise BrokenRun("Triton's interpreter computes wrong values in bfloat16 and fp8")
    _set_batch_invariance(setup.batch_invariant or _INVARIANT_BY_THE_USER)
    limits = setup.limits
    # A draft model reads one more token for each request.
    drafter_room = limits.max_num_seqs if setup.drafter else 0
    folder = (config_folder if setup.no_reference else model_folder)(setup.model)
    arguments: dict[str, Any] = {
        **model_arguments(folder, setup.images),
        "dtype": setup.dtype,
        "attention_backend": backend if takes_a_plain_cache(backend) else None,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens + drafter_room,
        "kv_cache_memory_bytes": 1,
        "gpu_memory_utilization": 0.01,
        "compilation_config": {
            **_choose_compiler(setup),
            "cudagraph_mode": graphs,
            "cudagraph_capture_sizes": list(limits.capture_sizes),
            **({"custom_ops": ["none"]} if emulated else {}),
            **setup.compilation,
        },
        "kernel_config": {
            "enable_flashinfer_autotune": False,
            "enable_cutedsl_warmup": False,
            "enable_jit_warmup": False,
            "moe_backend": "triton",
        },
    }
    if why := why_unchecked(setup):
        raise BrokenRun(why)
    if setup.tower:
        images = {"image": limits.max_model_len, "video": 0}
        arguments |= {"language_model_only": False, "limit_mm_per_prompt": images}
    if setup.tower and emulated:
        arguments["mm_encoder_attn_backend"] = "TRITON_ATTN"
    if setup.kind.pooling:
        arguments["runner"] = "pooling"
    if setup.must_fuse:
        arguments["compilation_config"]["inductor_compile_config"] = {"force_disable_caches": True}
    arguments |= rank_arguments(setup)
    if arguments.get("disable_custom_all_reduce"):
        arguments["compilation_config"].setdefault("pass_config", {"fuse_allreduce_rms": False})
    if not setup.vllm_scheduler:
        arguments |= {"enable_prefix_caching": False, "async_scheduling": False}
    if setup.prefix_block and not setup.vllm_scheduler:
        arguments["prefix_cache_retention_interval"] = None
    if setup.drafts:
        older_vllm.allow_drafts()
        arguments["speculative_config"] = _speculation(setup, backend)
    if setup.takes_pauses and setup.drafter:
        arguments["sleep_preserve_parameter_names"] = ["draft.*"]
    if setup.adapters and setup.no_reference:
        raise BrokenRun("enable_lora needs a model that Transformers builds, to draw adapters for")
    if setup.adapters and setup.dtype == "float32":
        raise BrokenRun("enable_lora needs a `dtype` of 16 bits, as vLLM's LoRA kernels do")
    return merged(arguments, setup.options)


def require_fusions(setup: Setup) -> None:
    """Of a started engine. vLLM goes on in silence if a fusion's pattern matches nothing."""
    if setup.must_fuse:
        from vllm.compilation.passes.vllm_inductor_pass import get_match_table

        if not get_match_table().get("attn_quant_fusion"):
            raise BrokenRun("vLLM has fused no attention layer with its output's quantization")


def _choose_compiler(setup: Setup) -> dict[str, Any]:
    """vLLM overwrites the config's field for breakable graphs with the variable."""
    if setup.defaults:
        os.environ.pop(BREAKABLE, None)
        return {}
    compiled = setup.compiler != "none"
    os.environ[BREAKABLE] = "0" if compiled else "1"
    return {"mode": VLLM_COMPILE, "backend": setup.compiler} if compiled else {"mode": 0}


def _set_batch_invariance(invariant: bool) -> None:
    """Some kernels' modules have read the variable at their import, before the fork."""
    if invariant == envs.VLLM_BATCH_INVARIANT:
        return
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(invariant))
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and isinstance(vars(module).get("is_batch_invariant"), bool):
            vars(module)["is_batch_invariant"] = invariant


def takes_a_plain_cache(backend: str | None) -> bool:
    """One that does not cannot be named: vLLM leaves some layers unpacked, and picks for each."""
    return not backend or AttentionBackendEnum[backend].get_class().supports_kv_cache_dtype("auto")


def _speculation(setup: Setup, backend: str | None) -> dict[str, Any]:
    method: dict[str, Any] = {"method": "ngram_gpu", "prompt_lookup_min": 2, "prompt_lookup_max": 3}
    if setup.drafter:
        folder = (model_folder if setup.has_draft_model else config_folder)(setup.drafter)
        method = {
            "method": DRAFT_MODEL,
            "model": model_arguments(folder)["model"],
            "attention_backend": backend,
            "draft_load_config": {"load_format": "auto" if setup.has_draft_model else DRAWN},
        }
    return method | setup.speculation | {"num_speculative_tokens": setup.drafts}
