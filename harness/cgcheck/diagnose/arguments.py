"""Sorts a deployment's arguments and variables into what a twin takes, and what it cannot."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cgcheck.core.deployment import Deployment, Gap
from cgcheck.core.engine_changes import MOST_ADAPTERS, RESERVED, why_unhonoured
from cgcheck.core.ranks import OPTIONS
from cgcheck.diagnose.connector import CONNECTOR
from cgcheck.diagnose.line import flag

RESOLVED = (
    *("dtype", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "enforce_eager"),
    *("compilation_config", "cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("attention_backend", "async_scheduling", "enable_prefix_caching", "kv_cache_dtype"),
)
"""The twin gets what vLLM makes of these."""
SPECULATION = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_READ_APART = {
    *(
        "model",
        "trust_remote_code",
        "hf_overrides",
        "hf_config_path",
        "quantization",
        "speculative_config",
        "runner",
        "convert",
        "enable_eplb",
        "eplb_config",
    ),
    *(*SPECULATION, *OPTIONS.values(), *RESOLVED, *CONNECTOR),
}
_OWN_KERNELS = ("moe_backend", "kernel_config", "enable_flashinfer_autotune", "all2all_backend")
_AS_IN_A_TWIN = {
    "enable_flashinfer_autotune": False,
    "enable_cutedsl_warmup": False,
    "enable_jit_warmup": False,
}
"""A line may spell out what its twin has anyway."""
_WHERE_RANKS_RUN = re.compile(r"data_parallel_\w+|nnodes|node_rank|master_\w+|device_ids")
"""The twin still has ranks of each kind, so these only make its verdict weaker."""
_NEVER_EXERCISED = {
    "mm_encoder_only": (True, "the twin has no encoder"),
    "compilation_config.compile_mm_encoder": (True, "the twin has no encoder"),
}
"""With these values, a line asks for something that a twin would accept and never run."""
_SET_BY_CGCHECK = re.compile(
    r"mode|backend|cudagraph_mode|\w*capture\w*|use_breakable\w+|\w+_(dir|path)|encoder_cudagraph\w+"
)
_OVERRULED = {
    "VLLM_USE_V2_MODEL_RUNNER": ("0", "the twin runs on the V2 runner"),
    "VLLM_HAS_FLASHINFER_CUBIN": ("0", "the twin picks FlashInfer's kernels as if it were 1"),
}


class Arguments(NamedTuple):
    options: dict[str, Any]
    """The twin takes them as they are."""
    compilation: dict[str, Any]
    speculation: dict[str, Any]
    gaps: list[Gap]


def sort_arguments(
    deployment: Deployment, variables: Mapping[str, str], moe_backend: str = "triton"
) -> Arguments:
    """`moe_backend` is the twin's kernel for experts."""
    given, options = deployment.given, {}
    gaps = [*_overruled(variables), *_never_exercised(given)]
    alike = _AS_IN_A_TWIN | {"moe_backend": moe_backend}
    for name, value in given.items():
        stated = value if name == "kernel_config" else {name: value}
        same = all(key in alike and alike[key] == each for key, each in stated.items())
        if same or name in deployment.beside_the_point or name in _READ_APART:
            continue
        own = name in RESERVED or name in _OWN_KERNELS
        if why := why_unhonoured(name) or ("cgcheck sets it itself" if own else ""):
            asked = "" if _WHERE_RANKS_RUN.fullmatch(name) else flag(name)
            gaps.append(Gap(f"{flag(name)}, as {why}", asked))
        else:
            options[name] = value
    if options.get("max_loras", 0) > MOST_ADAPTERS:
        gaps.append(Gap(f"more than {MOST_ADAPTERS} adapters in a step"))
        options["max_loras"] = MOST_ADAPTERS
    compilation = given.get("compilation_config", {}).items()
    speculation = given.get("speculative_config", {})
    speculation = speculation | {
        key: given[name] for name, key in SPECULATION.items() if name in given
    }
    kept = {key: value for key, value in compilation if not _SET_BY_CGCHECK.fullmatch(key)}
    return Arguments(options, kept, speculation, gaps)


def _overruled(variables: Mapping[str, str]) -> Iterator[Gap]:
    for name, (value, why) in _OVERRULED.items():
        if variables.get(name) == value:
            yield Gap(f"{name}={value}, as {why}", f"{name}={value}")


def _never_exercised(given: Mapping[str, Any]) -> Iterator[Gap]:
    for path, (value, why) in _NEVER_EXERCISED.items():
        config, _, name = path.rpartition(".")
        if (given.get(config, {}) if config else given).get(name) == value:
            spelt = f"{flag(config)}.{name}" if config else flag(name)
            yield Gap(f"{spelt}, as {why}", spelt)
