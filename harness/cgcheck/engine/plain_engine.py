"""An engine as a script would start it, without cgcheck."""

import json
import os
from pathlib import Path
from typing import Any

from cgcheck.core.ranks import ON_LOOPBACK, SHARING_A_GPU
from cgcheck.core.spec import EngineSpec, PlainEngine
from cgcheck.engine.config import engine_arguments, named_backend

_VARIABLES = (
    *("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_V2_MODEL_RUNNER", "VLLM_NO_USAGE_STATS"),
    *("VLLM_USE_BREAKABLE_CUDAGRAPH", "VLLM_HAS_FLASHINFER_CUBIN", "VLLM_USE_FLASHINFER_SAMPLER"),
    *("VLLM_DISABLE_COMPILE_CACHE", "VLLM_DEEP_GEMM_WARMUP", "VLLM_TRITON_FORCE_FIRST_CONFIG"),
)
_THE_SCRIPT_S_OWN = (
    *("model", "load_format", "draft_load_config"),
    *("skip_tokenizer_init", "trust_remote_code"),
)
_CACHE_BYTES = {False: 2 << 30, True: 256 << 20}


def plain_engine(spec: EngineSpec, emulated: bool) -> PlainEngine:
    """The script writes the folders of the models, and draws their weights."""
    setup, drafter = spec.setup, None
    arguments = engine_arguments(setup, named_backend(spec), spec.graphs_in_use, emulated)
    config = _with_architectures(setup.model, arguments["model"])
    if setup.drafter:
        drafter = _with_architectures(setup.drafter, arguments["speculative_config"]["model"])
        arguments["speculative_config"] = _stated(arguments["speculative_config"])
    names = *_VARIABLES, *(["VLLM_BATCH_INVARIANT"] if setup.batch_invariant else [])
    shared = ON_LOOPBACK | SHARING_A_GPU if setup.ranks.count > 1 else {}
    return PlainEngine(
        config,
        _stated(arguments) | {"kv_cache_memory_bytes": _CACHE_BYTES[emulated]},
        {name: os.environ[name] for name in names if name in os.environ} | shared,
        drafter,
    )


def _with_architectures(config: dict[str, Any], folder: str) -> dict[str, Any]:
    written = json.loads(Path(folder, "config.json").read_bytes())
    return {"architectures": written["architectures"]} | config


def _stated(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in arguments.items() if v is not None and k not in _THE_SCRIPT_S_OWN}
