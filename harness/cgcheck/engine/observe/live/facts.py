"""What a started worker says about itself."""

import itertools
from typing import Any

from msgspec.structs import replace
from vllm.v1.kv_cache_interface import MambaSpec

from cgcheck.core.limits import Limits
from cgcheck.core.live import LiveFacts
from cgcheck.core.ranks import OPTIONS
from cgcheck.core.spec import DRAFTS_BY_BATCH, EngineSpec, Setup
from cgcheck.engine.environment import environment
from cgcheck.engine.kernels import compiler_of
from cgcheck.engine.observe.backends import choices_of, encoder_groups, recurrent_backends
from cgcheck.engine.observe.patches import drafter_modules
from cgcheck.engine.source_files import PACKAGE

_OF_THE_MODEL = ("model_type", "attn_logit_softcapping")
"""What the triggers of known bugs ask about."""


def live_facts(runner: Any, emulated: bool) -> LiveFacts:
    config = runner.vllm_config
    scheduler, parallel = config.scheduler_config, config.parallel_config
    groups = list(itertools.chain(*runner.attn_groups, encoder_groups(runner)))
    attending = [group for group in groups if not isinstance(group.kv_cache_spec, MambaSpec)]
    limits = Limits(
        scheduler.max_num_seqs,
        scheduler.max_num_batched_tokens,
        config.model_config.max_model_len,
        capture_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
    )
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    # Under an external launcher, the world already holds the data-parallel ranks.
    of_a_batch = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    of_a_batch *= parallel.prefill_context_parallel_size
    rank = parallel.data_parallel_index * of_a_batch + parallel.rank % of_a_batch
    return LiveFacts(
        environment(emulated),
        next((group.backend.get_name() for group in attending or groups), "NO_ATTENTION"),
        runner.cudagraph_manager.cudagraph_mode.name,
        limits,
        drafts,
        _as_an_engine(runner, limits, drafts),
        rank if rank or of_a_batch * parallel.data_parallel_size > 1 else None,
        first_of_its_batch=rank % of_a_batch == 0,
        setup=_as_a_setup(runner, limits, drafts),
        choices=choices_of(runner),
        package=str(PACKAGE),
    )


def _as_a_setup(runner: Any, limits: Limits, drafts: int) -> Setup:
    config, model = runner.vllm_config, runner.model_config
    options = {
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "block_size": config.cache_config.block_size,
        "async_scheduling": config.scheduler_config.async_scheduling,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "enable_lora": bool(config.lora_config),
    }
    # Triggers only ask whether there are several ranks of a kind.
    options |= {name: min(2, getattr(config.parallel_config, name)) for name in OPTIONS.values()}
    text = {name: getattr(model.hf_text_config, name, None) for name in _OF_THE_MODEL}
    has_a_model = bool(drafter_modules(runner.speculator))
    return Setup(
        model=text | {"architectures": [model.architecture]},
        dtype=str(model.dtype).removeprefix("torch."),
        limits=limits,
        options=options,
        drafts=drafts,
        drafter={"model_type": ""} if has_a_model else None,
        speculation={"method": config.speculative_config.method} if has_a_model else {},
        compiler=compiler_of(config),
        vllm_scheduler=True,
        tower=runner.model_state.supports_mm_inputs,
        also_runs=recurrent_backends(runner),
    )


def _as_an_engine(runner: Any, limits: Limits, drafts: int) -> EngineSpec | None:
    """An engine with the worker's graphs, whose `max_num_seqs` is its widest decode graph."""
    config, mode = runner.vllm_config, runner.cudagraph_manager.cudagraph_mode
    parallel, compilation = config.parallel_config, config.compilation_config
    # The mode then depends on more than this rank's batch, or on whether vLLM splits that.
    if (
        parallel.data_parallel_size * parallel.prefill_context_parallel_size > 1
        or config.model_config.is_encoder_decoder
        or getattr(runner, "ubatch_runner", None)
    ):
        return None
    shared, query = limits.capture_sizes, 1 + drafts
    tokens = getattr(compilation, "prefill_cudagraph_capture_token_sizes", shared) or ()
    reachable = (size for size in tokens if size <= limits.max_num_seqs * limits.max_model_len)
    most = getattr(compilation, "max_decode_cudagraph_capture_tokens", None)
    most = min(filter(None, (most, max(shared, default=0), limits.max_num_batched_tokens)))
    rounded = [size // query for size in shared if size // query <= limits.max_num_seqs]
    widths = getattr(compilation, "decode_cudagraph_capture_request_sizes", rounded) or ()
    varying = getattr(config.speculative_config, DRAFTS_BY_BATCH, None)
    if varying or not (mode.separate_routine() and mode.decode_mode().name == "FULL"):
        widths = ()
    decodes = max((width for width in widths if width * query <= most), default=0)
    sizes = shared if mode.mixed_mode().name == "NONE" else tuple(reachable)
    own = replace(limits, max_num_seqs=decodes, capture_sizes=sizes)
    return EngineSpec("", Setup(limits=own, drafts=drafts), mode.name) if sizes else None
