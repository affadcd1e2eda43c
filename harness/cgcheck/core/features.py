"""The one table of features. A setup is a model plus some of these, whoever builds it."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from cgcheck.core.drafters import DRAFTS, assistant, own_mtp_layers, small_drafter
from cgcheck.core.errors import Misfit
from cgcheck.core.spec import ModelKind, Setup, merged
from cgcheck.core.user_model import text_key, text_of

_TOWER_GRAPHS = {
    "cudagraph_mm_encoder": True,
    "encoder_cudagraph_token_budgets": [8, 32, 256],
    "encoder_cudagraph_max_vision_items_per_batch": 8,
}
"""A step with more images or tokens runs its tower eagerly."""
HOST_CONNECTOR: dict[str, Any] = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 26},
}
_MOVING_EXPERTS: dict[str, Any] = {"window_size": 2, "step_interval": 2, "num_redundant_experts": 4}
_MOVING_EXPERTS |= {"use_async": False, "communicator": "torch_gloo"}
_TAKE_ANY_HEADS = ("llama", "mistral", "gemma2", "granite_swa", "qwen3_moe")
"""Model types in which no other value depends on `head_dim`."""
_PLAIN_CACHE = re.compile(r"auto|b?float\d+|fp8(_e\dm\d)?")
_Explored = Literal["everywhere", "on a GPU", "never"]


class Feature(NamedTuple):
    kind: str
    """A setup has at most one feature of a kind."""
    sets: Mapping[str, Any]
    """Fields of `Setup`. Tables such as `options` are merged with those that it has."""
    fit: Callable[[Setup, str], Setup] = lambda setup, name: setup
    """Adapts the model to the feature of that name, or raises `Misfit`."""
    explored: _Explored = "everywhere"
    """Where `cgcheck explore` adds it to setups."""


def _with_model(setup: Setup, **values: Any) -> Setup:
    key = text_key(setup.model)
    return setup.changed({"model": {key: values} if key else values})


def _fit_heads(setup: Setup, name: str) -> Setup:
    if setup.model.get("model_type") not in _TAKE_ANY_HEADS:
        raise Misfit(f"only these types of model get {name}: {', '.join(_TAKE_ANY_HEADS)}")
    return setup


def has_experts(model: dict[str, Any]) -> bool:
    return any("experts" in key and value for key, value in text_of(model).items())


def _needs_experts(setup: Setup, name: str) -> Setup:
    if not has_experts(setup.model):
        raise Misfit(f"{name} needs experts; without them, ranks are engines of their own")
    return setup


def _needs_a_cache(setup: Setup, name: str) -> Setup:
    if setup.kind.attention == "encoder_only":
        raise Misfit(f"vLLM refuses {name} for an encoder's attention")
    return setup


def _one_kv_head(setup: Setup, name: str) -> Setup:
    """DCP splits a KV cache that each rank would otherwise hold whole."""
    latent = text_of(setup.model).get("kv_lora_rank")
    return setup if latent else _with_model(setup, num_key_value_heads=1)


def _needs_a_drafter(setup: Setup, name: str) -> Setup:
    if not setup.drafter:
        raise Misfit(f"{name} needs a drafter with a model")
    return setup


def _fit_lora(setup: Setup, name: str) -> Setup:
    """vLLM's LoRA kernels need a type of 16 bits."""
    if setup.no_reference:
        raise Misfit(f"{name} needs a model that Transformers builds, to draw adapters for")
    return replace(setup, dtype="float16") if setup.dtype == "float32" else setup


def _small_tower(setup: Setup, name: str) -> Setup:
    """Two blocks of a tower that takes flat patches, as those of the Qwen-VL family do."""
    vision = setup.model.get("vision_config") or {}
    if not (setup.images and {"depth", "patch_size", "temporal_patch_size"} <= vision.keys()):
        raise Misfit(f"{name} needs images, and a vision tower like Qwen-VL's")
    output = "out_hidden_size" if "out_hidden_size" in vision else "hidden_size"
    small = {"intermediate_size": 256, "deepstack_visual_indexes": [0, 1]}
    small |= {"fullatt_block_indexes": [1], "depth": 2, output: text_of(setup.model)["hidden_size"]}
    return setup.changed({"model": {"vision_config": {k: small[k] for k in vision.keys() & small}}})


def _options(**options: Any) -> dict[str, Any]:
    return {"options": options}


def _cache(dtype: str, explored: _Explored) -> Feature:
    return Feature("cache", _options(kv_cache_dtype=dtype), _needs_a_cache, explored)


def _attention(kernel: str | None = None, **config: Any) -> Feature:
    sets = _options(attention_config=config) | ({"kernel": kernel} if kernel else {})
    return Feature("kernel", sets, explored="never")


def _drafting(method: str) -> dict[str, Any]:
    return {"drafts": DRAFTS, "speculation": {"method": method}}


FEATURES: dict[str, Feature] = {
    "heads64": Feature("head size", {"model": {"head_dim": 64}}, _fit_heads),
    "heads96": Feature("head size", {"model": {"head_dim": 96}}, _fit_heads),
    "heads128": Feature("head size", {"model": {"head_dim": 128}}, _fit_heads),
    "heads256": Feature("head size", {"model": {"head_dim": 256}}, _fit_heads, "on a GPU"),
    "fp8": _cache("fp8", "on a GPU"),
    "fp8-ds-mla": _cache("fp8_ds_mla", "on a GPU"),
    "fp8-per-token": _cache("fp8_per_token_head", "on a GPU"),
    "int8": _cache("int8_per_token_head", "everywhere"),
    "int4": _cache("int4_per_token_head", "on a GPU"),
    "turboquant": _cache("turboquant_4bit_nc", "never"),
    "block16": Feature("block size", _options(block_size=16)),
    "block32": Feature("block size", _options(block_size=32)),
    "block64": Feature("block size", _options(block_size=64), explored="on a GPU"),
    "block128": Feature("block size", _options(block_size=128), explored="on a GPU"),
    "block256": Feature("block size", _options(block_size=256), explored="on a GPU"),
    "prefix-caching": Feature("prefixes", _options(enable_prefix_caching=True), explored="never"),
    "tp2": Feature("ranks", _options(tensor_parallel_size=2)),
    "dcp2": Feature(
        "ranks",
        _options(tensor_parallel_size=2, decode_context_parallel_size=2),
        _one_kv_head,
        "on a GPU",
    ),
    "pcp2": Feature("ranks", _options(prefill_context_parallel_size=2), explored="on a GPU"),
    "dp2": Feature("ranks", _options(data_parallel_size=2), _needs_experts),
    "pp2": Feature("ranks", _options(pipeline_parallel_size=2), explored="never"),
    "ep": Feature("experts", _options(enable_expert_parallel=True), _needs_experts, "never"),
    "eplb": Feature(
        "experts",
        _options(enable_expert_parallel=True, enable_eplb=True, eplb_config=_MOVING_EXPERTS),
        _needs_experts,
        "never",
    ),
    "interleave4": Feature("interleave", _options(cp_kv_cache_interleave_size=4), explored="never"),
    "drafts": Feature("drafter", {"drafts": DRAFTS}),
    "drafter": Feature("drafter", {"drafts": DRAFTS}, small_drafter),
    "eagle": Feature("drafter", _drafting("eagle"), small_drafter),
    "eagle3": Feature("drafter", _drafting("eagle3"), small_drafter),
    "dflash": Feature("drafter", _drafting("dflash"), small_drafter),
    "dspark": Feature("drafter", _drafting("dspark"), small_drafter, "never"),
    "assistant": Feature("drafter", _drafting("mtp"), assistant, "never"),
    "mtp": Feature("drafter", _drafting("mtp"), own_mtp_layers, "never"),
    "adaptive": Feature(
        "verification", {"speculation": {"enable_adaptive_verification": True}}, explored="never"
    ),
    "probabilistic": Feature(
        "draft sampling",
        {"speculation": {"draft_sample_method": "probabilistic"}},
        _needs_a_drafter,
        "never",
    ),
    "lora": Feature(
        "adapters", _options(enable_lora=True, max_loras=2, max_lora_rank=8), _fit_lora
    ),
    "compiled": Feature("compiler", {"compiler": "eager"}),
    "inductor": Feature("compiler", {"compiler": "inductor"}, explored="on a GPU"),
    "defaults": Feature("compiler", {"defaults": True}, explored="never"),
    "served": Feature("scheduler", {"vllm_scheduler": True}),
    "connector": Feature(
        "connector",
        {"vllm_scheduler": True, **_options(kv_transfer_config=HOST_CONNECTOR)},
        explored="never",
    ),
    "sleep": Feature("sleep", _options(enable_sleep_mode=True)),
    "pooling": Feature("runner", {"kind": ModelKind(pooling=True)}, explored="never"),
    "prompt-embeds": Feature("prompts", _options(enable_prompt_embeds=True), explored="never"),
    "fast-prefill": Feature("prefill", _options(kv_sharing_fast_prefill=True), explored="never"),
    "transformers": Feature("model code", _options(model_impl="transformers"), explored="never"),
    "offload": Feature("offload", _options(cpu_offload_gb=1), explored="never"),
    "prefetch": Feature(
        "offload", _options(offload_group_size=1, offload_num_in_group=1), explored="never"
    ),
    "partition": Feature(
        "partition", {"compilation": {"use_inductor_graph_partition": True}}, explored="never"
    ),
    "tower": Feature("tower", {"tower": True, "compilation": _TOWER_GRAPHS}, _small_tower, "never"),
    "invariant": Feature("invariance", {"batch_invariant": True}, explored="never"),
    # FlashInfer decodes in its wrappers, or in the kernel of TensorRT-LLM that suits the GPU.
    "wrappers": _attention(use_trtllm_attention=False),
    "xqa": _attention("XQA", use_trtllm_attention=True),
    "trtllm-gen": _attention("TRTLLM_GEN", use_trtllm_attention=True),
    "fa2": _attention(flash_attn_version=2),
}
"""In the order in which they are added: a drafter takes its heads from the finished model."""
COMPILERS = [name for name, feature in FEATURES.items() if "compiler" in feature.sets]


def with_features(setup: Setup, names: Iterable[str]) -> Setup:
    """Whether vLLM takes the result is for vLLM to say. The order of `names` does not matter."""
    for name in filter(set(names).__contains__, FEATURES):
        feature = FEATURES[name]
        held = features_of(setup).get(feature.kind)
        if held and (feature.kind != "head size" or held == name):
            raise Misfit(f"it cannot get {name}, since it has {held}")
        setup = feature.fit(setup, name).changed(feature.sets)
        if why := why_unchecked(setup):
            raise Misfit(f"it cannot get {name}, since {why}")
    return setup


def why_unchecked(setup: Setup) -> str:
    """Of a combination that cgcheck has no way to drive or to judge."""
    ranks, scheduled = setup.ranks, setup.drafts or setup.vllm_scheduler
    if not setup.kind.is_plain and (scheduled or setup.images):
        return "only a decoder that generates is checked with drafts, images or vLLM's scheduler"
    if ranks.pipeline > 1 and (scheduled or ranks.data * ranks.prefill_context > 1):
        return "pipeline stages are checked without drafts, vLLM's scheduler, DP and PCP"
    if (ranks.pipeline > 1 or setup.fast_prefill) and setup.no_reference:
        return "pipeline stages and fast prefill need a model that Transformers builds"
    packed = not _PLAIN_CACHE.fullmatch(str(setup.options.get("kv_cache_dtype", "auto")))
    if setup.fast_prefill and (packed or setup.batch_invariant):
        return (
            "a packed KV cache and batch invariance need the solo truth, which fast prefill lacks"
        )
    if setup.embeds_prompts and ranks.count > ranks.tensor:
        return "prompt embeddings are checked with no other ranks than tensor-parallel ones"
    if setup.drafts and "speculative_config" in setup.options:
        return "vLLM takes one method of speculation, and this setup's makes no draft tokens"
    if setup.balances_experts and (setup.no_reference or setup.drafter or setup.takes_pauses):
        return (
            "expert load balancing is checked on a model that Transformers builds, without a "
            "drafter's model and without sleep"
        )
    if setup.has_connector and ranks.count > ranks.tensor:
        return "a KV connector is checked with no other ranks than tensor-parallel ones"
    if setup.drafter and (setup.embeds_prompts or setup.fast_prefill):
        return "a drafter with a model is checked without prompt embeddings and fast prefill"
    return ""


def can_have(setup: Setup, names: Iterable[str]) -> bool:
    try:
        return bool(with_features(setup, names))
    except Misfit:
        return False


def explored_features(emulated: bool) -> tuple[str, ...]:
    places = ("everywhere",) if emulated else ("everywhere", "on a GPU")
    return tuple(name for name, feature in FEATURES.items() if feature.explored in places)


def features_of(setup: Setup) -> dict[str, str]:
    """By kind, those that `explore` pairs up. A value that no feature sets gets a name too."""
    text, options, ranks = text_of(setup.model), setup.options, setup.ranks
    sizes = {"tp": ranks.tensor // ranks.decode_context, "dcp": ranks.decode_context}
    sizes |= {"pcp": ranks.prefill_context, "dp": ranks.data, "pp": ranks.pipeline}
    cache = options.get("kv_cache_dtype", "auto")
    exact = {
        feature.kind: name
        for name, feature in FEATURES.items()
        if feature.explored != "never" and _has(setup, feature.sets)
    }
    found = exact | {
        "head size": "head_dim" in text and f"heads{text['head_dim']}",
        "cache": exact.get("cache", cache != "auto" and cache),
        "block size": options.get("block_size") and f"block{options['block_size']}",
        "ranks": "-".join(f"{short}{size}" for short, size in sizes.items() if size > 1),
        "drafter": setup.drafts and _drafter_of(setup),
        "adapters": setup.adapters and "lora",
        "compiler": exact.get("compiler", setup.defaults and "defaults"),
    }
    return {kind: str(name) for kind, name in found.items() if name}


def _has(setup: Setup, sets: Mapping[str, Any]) -> bool:
    own = {name: getattr(setup, name) for name in sets}
    return merged(own, sets) == own


def _drafter_of(setup: Setup) -> str:
    if not setup.drafter:
        return "drafts"
    return "drafter" if setup.has_draft_model else str(setup.speculation["method"])
