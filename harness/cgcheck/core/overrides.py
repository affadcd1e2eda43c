"""The one list of all that cgcheck sets differently from `vllm serve`, with the reason for each."""

from typing import NamedTuple


class Override(NamedTuple):
    why: str
    own: object = ...
    """The value that leaves the choice to vLLM, if a setup may state one."""


_LIMIT = Override("The setup's limits are small, so that many engines fit and start quickly.")
_SIZE = Override(
    "Other engines share the GPU, so free memory says nothing. The cache holds `cache_tokens`."
)
_COMPILER = Override("The setup names the compiler. `defaults` setups leave it to vLLM.")
_WARM_UP = Override("The warm-up builds each kernel that a server might need, which takes minutes.")
_TUNING = Override("Tuning builds every variant, and picks by timings that vary from run to run.")
_SHARED_GPU = Override("Ranks that share a GPU cannot use it.", False)
_OWN_BATCHES = Override("The scenario forms the batches, unless the setup is `served`.", True)

ARGUMENTS: dict[str, Override] = {
    "attention_backend": Override(
        "It is the backend under test. `defaults` setups name none to get vLLM's first choice.",
        None,
    ),
    "max_model_len": _LIMIT,
    "max_num_seqs": _LIMIT,
    "max_num_batched_tokens": _LIMIT,
    "compilation_config.cudagraph_capture_sizes": _LIMIT,
    "compilation_config.cudagraph_mode": Override(
        "It is the graph mode under test.", "FULL_AND_PIECEWISE"
    ),
    "compilation_config.mode": _COMPILER,
    "compilation_config.backend": _COMPILER,
    "compilation_config.custom_ops": Override("Compiled CUDA kernels cannot be emulated."),
    "compilation_config.inductor_compile_config": Override(
        "A hit in Inductor's cache would skip the fusion that the setup counts."
    ),
    "compilation_config.pass_config.fuse_allreduce_rms": _SHARED_GPU._replace(own=True),
    "disable_custom_all_reduce": _SHARED_GPU,
    "distributed_executor_backend": Override("cgcheck starts each rank, so that each is checked."),
    "kv_cache_memory_bytes": _SIZE,
    "gpu_memory_utilization": _SIZE,
    "kernel_config.enable_jit_warmup": _WARM_UP,
    "kernel_config.enable_cutedsl_warmup": _WARM_UP,
    "kernel_config.enable_flashinfer_autotune": _TUNING,
    "kernel_config.moe_backend": Override(
        "vLLM's first choice takes minutes to build, from files on NVIDIA's server. `defaults` "
        "setups take it where those files can be had.",
        "auto",
    ),
    "gdn_prefill_backend": Override(
        "Each engine would compile FlashInfer's kernel anew. `defaults` setups take it.", "auto"
    ),
    "enable_prefix_caching": _OWN_BATCHES,
    "async_scheduling": _OWN_BATCHES,
    "prefix_cache_retention_interval": Override(
        "A scenario's shared prefix may end in the middle of a prompt."
    ),
    "sleep_preserve_parameter_names": Override("A reload restores only the target's weights."),
    "skip_tokenizer_init": Override("Scenarios are made of token ids."),
    "load_format": Override("The weights are drawn, since vLLM's dummy ones hide wrong attention."),
    "language_model_only": Override(
        "Images and audio are drawn embeddings, unless the setup has the feature `tower`.", False
    ),
    "eplb_config": Override(
        "Experts move after every other step, and at once, so that short scenarios see them move."
    ),
    "kv_transfer_config": Override(
        "The connector gets little host memory, and each step waits for its transfers, so that "
        "every pass forms the same batches."
    ),
    "mm_encoder_attn_backend": Override("No other attention of a tower can be emulated."),
}
"""Keys of vLLM's `EngineArgs`. A dot reaches into a table."""

_IN_PROCESS = Override("cgcheck drives the V2 model runner, in its own process.")
VARIABLES: dict[str, tuple[str, Override]] = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": ("0", _IN_PROCESS),
    "VLLM_USE_V2_MODEL_RUNNER": ("1", _IN_PROCESS),
    "VLLM_USE_BREAKABLE_CUDAGRAPH": ("1", _COMPILER),
    "VLLM_USE_FLASHINFER_SAMPLER": ("0", Override("The target samples nothing.")),
    "VLLM_TRITON_FORCE_FIRST_CONFIG": ("1", _TUNING),
    "VLLM_DEEP_GEMM_WARMUP": ("skip", _WARM_UP),
    "VLLM_DISABLE_COMPILE_CACHE": (
        "1",
        Override("A cached or AOT-loaded model would hide a change to the code under test."),
    ),
}
"""With their values. They are set before vLLM is imported."""

_FORCED_TOKENS = Override("Tokens come from the scenario, so that all modes see the same ones.")
_FEWER_BUILDS = Override("The default builds kernels for each batch size, and no cache keeps them.")
PATCHED: dict[str, Override] = {
    "enable_extensible_kv_cache": Override(
        "A KV cache of a stated size is not extensible. `defaults` setups keep vLLM's choice."
    ),
    "sampler": _FORCED_TOKENS,
    "draft sampler": _FORCED_TOKENS,
    "router kernel": _FEWER_BUILDS,
    "mHC splits": _FEWER_BUILDS,
}
"""What follows from an argument, or is changed by a hook."""

OVERRIDES = ARGUMENTS | {name: each for name, (_, each) in VARIABLES.items()} | PATCHED
