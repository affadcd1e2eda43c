"""What differs in older releases of vLLM, and every patch that only they need.

Each choice goes by what exists. A version number says little about a fork or a checkout.
"""

import contextlib
import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, get_args

import torch
from vllm.config import VllmConfig
from vllm.config.cache import CacheDType
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from cgcheck.core.spec import ReleaseRules, Setup
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.hooks.lookup import exists
from cgcheck.engine.hooks.startup import is_current

_GPU = "vllm.v1.worker.gpu"


def layer_specs(group: Any) -> dict[str, Any]:
    """Before 0.35, a cache group has one spec, which may hold those of its layers."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: own.get(name, group.kv_cache_spec) for name in group.layer_names}


def block_size(group: Any) -> int:
    return int(getattr(group, "block_size", None) or group.kv_cache_spec.block_size)


def blocks_a_request(group: Any, config: Any) -> int:
    """Before 0.35, only a group's spec knows."""
    if hasattr(group, "max_allocated_blocks_per_request"):
        return int(group.max_allocated_blocks_per_request(config))
    spec = group.kv_cache_spec
    return int(spec.max_memory_usage_bytes(config) // spec.page_size_bytes)


def cached_prefix(manager: Any, request: Any, most: int) -> Any:
    """Before 0.33, the lookup takes no limit."""
    limited = len(inspect.signature(manager.get_computed_blocks).parameters) > 1
    return manager.get_computed_blocks(request, *([most] if limited else []))


def drafting(runner: Any) -> Any:
    """The context in which the runner has its drafter propose, if it has one."""
    return getattr(runner, "draft_context", contextlib.nullcontext)()


def drafts_in_parallel(speculation: Any) -> bool:
    """Before 0.34, a method of speculation has no config of its own."""
    return bool(getattr(speculation, "speculator_config", speculation).parallel_drafting)


def verifies_drafts(config: Any) -> bool:
    """Not on an instance that only prefills, nor if the method only extracts hidden states."""
    method = getattr(config.speculative_config, "speculator_config", None)
    proposes = getattr(method, "proposes_draft_tokens", True)
    return bool(proposes and getattr(config, "num_scheduled_spec_tokens", 1))


def lookahead(config: Any) -> int:
    """How many tokens beyond a prompt chunk the drafter reads: one for each module of MTP's."""
    return max(1, int(getattr(config, "num_prefill_lookahead_tokens", 1)))


def skips_drafts(scheduler: Any) -> bool:
    return bool(getattr(scheduler, "can_skip_drafts", False))


def aligns_chunks(cache: Any) -> bool:
    """Older releases have a mode that saves recurrent states in the middle of a chunk."""
    mode = getattr(cache, "mamba_cache_mode", "align")
    return bool(cache.enable_prefix_caching) and mode == "align"


def rules() -> ReleaseRules:
    return ReleaseRules(
        decodes_prompt_tokens=exists(f"{_GPU}.input_batch:InputBatch", "decode_graph_eligible"),
        narrows_wide_graphs=_sizes_decode_graphs_by_requests(),
    )


def before_sizing_the_cache(notify: Callable[[Any, Any], None]) -> None:
    """`notify` gets the config and the cache groups."""
    if hooks.KV_CACHE_GROUPS.exists():
        hooks.KV_CACHE_GROUPS.after(lambda groups, config, *_: notify(config, groups))
    else:
        sizing = hooks.KV_CACHE_CONFIGS if hooks.KV_CACHE_CONFIGS.exists() else hooks.PLAN_KV_CACHE
        sizing.before(lambda config, *args: notify(config, args[-1]))


def too_old_for(setup: Setup) -> str:
    """Why this release has nothing to check in the setup."""
    if setup.has_connector and not (current_platform.is_cuda() or hooks.OFFLOAD_RUNTIME.exists()):
        return "a KV connector is emulated from vLLM 0.36 on"
    if is_current():
        return ""
    if setup.drafter and not _sizes_decode_graphs_by_requests():
        return "a draft model has no graphs before vLLM 0.34"
    # Their Transformers backend changes the classes that the reference is then made of.
    shares_classes = setup.options.get("model_impl") == "transformers"
    speculates = setup.speculation or "speculative_config" in setup.options
    more = speculates or setup.takes_pauses or setup.has_connector
    if more or setup.ranks.count > 1 or shares_classes:
        return "cgcheck drives this setup from vLLM 0.35 on"
    needs = (
        *((name, ModelRegistry.models) for name in setup.model.get("architectures", ())),
        *((name, AttentionBackendEnum.__members__) for name in setup.fixed_backends),
        (setup.options.get("kv_cache_dtype", "auto"), get_args(CacheDType)),
    )
    lacking = next((name for name, present in needs if name not in present), None)
    return f"this release of vLLM has no {lacking}" if lacking else ""


def has_the_v1_runner() -> bool:
    return hasattr(VllmConfig, "use_v2_model_runner")


def _sizes_decode_graphs_by_requests() -> bool:
    return exists("vllm.config:CompilationConfig", "decode_cudagraph_capture_request_sizes")


@functools.cache
def allow_drafts() -> None:
    if is_current() or importlib.util.find_spec(f"{_GPU}.spec_decode.ngram"):
        return

    @hooks.UNSUPPORTED_BY_V2.around
    def unsupported(original: Any, config: Any) -> list[str]:
        return [feature for feature in original(config) if "ngram_gpu" not in feature]

    @hooks.INIT_SPECULATOR.around
    def create(original: Any, config: Any, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        return _BlankProposer(config.num_speculative_tokens, device)


class _BlankProposer:
    supports_mm_inputs = False
    num_query_per_req, num_extra_query_per_req = 1, 0

    def __init__(self, drafts: int, device: torch.device) -> None:
        self._drafts, self._device = drafts, device

    def init_cudagraph_manager(self, mode: Any) -> None:
        """It has no graphs."""

    def capture(self) -> None:
        """It has no graphs."""

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        shape = input_batch.num_reqs, self._drafts
        return torch.zeros(shape, dtype=torch.int64, device=self._device)
