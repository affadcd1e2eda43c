"""An engine as a script would start it, without cgcheck."""

import json
import os

from msgspec.structs import replace

from harness.core.ranks import ON_LOOPBACK, SHARING_A_GPU
from harness.core.spec import EngineSpec, PlainEngine
from harness.engine.config import engine_arguments

_VARIABLES = (
    *("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_V2_MODEL_RUNNER", "VLLM_NO_USAGE_STATS"),
    *("VLLM_USE_BREAKABLE_CUDAGRAPH", "VLLM_HAS_FLASHINFER_CUBIN", "VLLM_USE_FLASHINFER_SAMPLER"),
    *("VLLM_DISABLE_COMPILE_CACHE", "VLLM_DEEP_GEMM_WARMUP", "VLLM_TRITON_FORCE_FIRST_CONFIG"),
)
_THE_SCRIPT_S_OWN = ("load_format", "skip_tokenizer_init", "trust_remote_code")
_CACHE_BYTES = {False: 2 << 30, True: 256 << 20}


def plain_engine(spec: EngineSpec, emulated: bool) -> PlainEngine:
    """N-grams stand in for a drafter, whose passes do not change the model's own rows."""
    setup = replace(spec.setup, drafter=None, speculation={})
    backend = None if setup.recurrent else spec.backend
    arguments = engine_arguments(setup, backend, spec.graphs, emulated)
    with open(os.path.join(arguments.pop("model"), "config.json"), encoding="utf-8") as file:
        architectures = json.load(file)["architectures"]
    kept = {k: v for k, v in arguments.items() if v is not None and k not in _THE_SCRIPT_S_OWN}
    names = *_VARIABLES, *(["VLLM_BATCH_INVARIANT"] * setup.batch_invariant)
    shared = ON_LOOPBACK | SHARING_A_GPU if setup.ranks.count > 1 else {}
    return PlainEngine(
        {"architectures": architectures} | setup.model,
        kept | {"kv_cache_memory_bytes": _CACHE_BYTES[emulated]},
        {name: os.environ[name] for name in names if name in os.environ} | shared,
    )
