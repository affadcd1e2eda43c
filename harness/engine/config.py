"""Turns a setup into vLLM's configuration."""

import json
import os
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import ModelRegistry

from harness.core.engine_changes import merged
from harness.core.errors import BrokenRun
from harness.core.spec import GraphConfig, Setup
from harness.core.user_model import CODE
from harness.engine import older_vllm
from harness.engine.models.weights import model_folder

_VLLM_COMPILE = 3


def vllm_config(setup: Setup, backend: str | None, graphs: GraphConfig, emulated: bool) -> Any:
    if emulated and (
        setup.dtype == "bfloat16" or "fp8" in str(setup.options.get("kv_cache_dtype"))
    ):
        raise BrokenRun("Triton's interpreter computes wrong values in bfloat16 and fp8")
    compiled = setup.compiler != "none"
    # vLLM overwrites the config field of this name with the variable.
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0" if compiled else "1"
    limits = setup.limits
    # A draft model reads one more token for each request.
    drafter_room = limits.max_num_seqs if setup.drafter else 0
    arguments: dict[str, Any] = {
        "model": _prepared(setup.model),
        "trust_remote_code": CODE in setup.model,
        "dtype": setup.dtype,
        "attention_backend": backend,
        "skip_tokenizer_init": True,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens + drafter_room,
        # With a stated size, vLLM does not measure free memory, which other engines would upset.
        # The real one is set in blocks, once vLLM has laid the cache out.
        "kv_cache_memory_bytes": 1,
        "gpu_memory_utilization": 0.01,
        "compilation_config": {
            **({"mode": _VLLM_COMPILE, "backend": setup.compiler} if compiled else {"mode": 0}),
            "cudagraph_mode": graphs,
            "cudagraph_capture_sizes": list(limits.capture_sizes),
            **({"custom_ops": ["none"]} if emulated else {}),
        },
        # These compile every kernel that a server might need, and the scenarios need few.
        "kernel_config": {
            "enable_flashinfer_autotune": False,
            "enable_cutedsl_warmup": False,
            "enable_jit_warmup": False,
        },
    }
    if not setup.vllm_scheduler:
        arguments |= {"enable_prefix_caching": False, "async_scheduling": False}
    if setup.drafts:
        older_vllm.allow_drafts()
        arguments["speculative_config"] = _speculation(setup, backend)
    return EngineArgs(**merged(arguments, setup.options)).create_engine_config()


def _speculation(setup: Setup, backend: str | None) -> dict[str, Any]:
    method: dict[str, Any] = {"method": "ngram_gpu", "prompt_lookup_min": 2, "prompt_lookup_max": 3}
    if setup.drafter:
        model = _prepared(setup.drafter)
        method = {"method": "draft_model", "model": model, "attention_backend": backend}
    return method | {"num_speculative_tokens": setup.drafts}


def _prepared(model: dict[str, Any]) -> str:
    """vLLM would inspect the model's class in a new interpreter, which takes half a minute."""
    folder = model_folder(model)
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    if known := ModelRegistry.models.get(architecture):
        ModelRegistry.register_model(architecture, known.load_model_cls())
    return str(folder)
