"""Sorts a deployment's arguments and variables into what a twin takes, and what it cannot."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from harness.core.deployment import Deployment
from harness.core.engine_changes import MOST_ADAPTERS, RESERVED, why_unhonoured
from harness.core.ranks import OPTIONS
from harness.diagnose.line import flag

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
    ),
    *(*SPECULATION, *OPTIONS.values(), *RESOLVED),
}
_OWN_KERNELS = ("moe_backend", "kernel_config", "enable_flashinfer_autotune", "all2all_backend")
_SET_BY_CGCHECK = re.compile(
    r"mode|backend|cudagraph_mode|\w*capture\w*|use_breakable\w+|\w+_(dir|path)"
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
    gaps: list[str]


def sort_arguments(deployment: Deployment, variables: Mapping[str, str]) -> Arguments:
    given, options, gaps = deployment.given, {}, list(_overruled(variables))
    for name, value in given.items():
        if name in deployment.beside_the_point or name in _READ_APART:
            continue
        own = name in RESERVED or name in _OWN_KERNELS
        if why := why_unhonoured(name) or "cgcheck sets it itself" * own:
            gaps.append(f"{flag(name)}, as {why}")
        else:
            options[name] = value
    if options.get("max_loras", 0) > MOST_ADAPTERS:
        gaps.append(f"more than {MOST_ADAPTERS} adapters in a step")
        options["max_loras"] = MOST_ADAPTERS
    compilation = given.get("compilation_config", {}).items()
    speculation = given.get("speculative_config", {})
    speculation = speculation | {
        key: given[name] for name, key in SPECULATION.items() if name in given
    }
    kept = {key: value for key, value in compilation if not _SET_BY_CGCHECK.fullmatch(key)}
    return Arguments(options, kept, speculation, gaps)


def _overruled(variables: Mapping[str, str]) -> Iterator[str]:
    for name, (value, why) in _OVERRULED.items():
        if variables.get(name) == value:
            yield f"{name}={value}, as {why}"
