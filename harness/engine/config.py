"""Turns a setup into vLLM's configuration."""

import json
import os
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import ModelRegistry

from harness.engine.models import model_folder
from harness.spec import GraphConfig, Setup

_LARGEST_BLOCK = 128


def vllm_config(setup: Setup, backend: str | None, graphs: GraphConfig, emulated: bool) -> Any:
    folder = model_folder(setup.model)
    _import_model(json.loads((folder / "config.json").read_text())["architectures"][0])
    # vLLM overwrites the config field of this name with the variable.
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
    limits = setup.limits
    arguments: dict[str, Any] = {
        "model": str(folder),
        "dtype": setup.dtype,
        "attention_backend": backend,
        "skip_tokenizer_init": True,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        # With a stated size, vLLM does not measure free memory, which other engines would upset.
        "kv_cache_memory_bytes": 1,
        "gpu_memory_utilization": 0.01,
        "enable_prefix_caching": False,
        "async_scheduling": False,
        "compilation_config": {
            "mode": 0,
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
    for name, value in setup.options.items():
        nested = isinstance(value, dict)
        arguments[name] = {**arguments.get(name, {}), **value} if nested else value
    config = EngineArgs(**arguments).create_engine_config()
    tokens = limits.cache_tokens + (limits.max_num_seqs + 1) * _LARGEST_BLOCK
    config.cache_config.kv_cache_memory_bytes = tokens * _bytes_per_token(config)
    return config


def _import_model(architecture: str) -> None:
    """vLLM would inspect the class in a new interpreter, which takes half a minute."""
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def _bytes_per_token(config: Any) -> int:
    model, parallel = config.model_config, config.parallel_config
    vectors = model.get_num_kv_heads(parallel) * (1 if model.use_mla else 2)
    return int(
        model.get_num_layers(parallel) * vectors * model.get_head_size() * model.dtype.itemsize
    )
