"""What can be added to a setup by name, and which of those a setup has."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from cgcheck.core.ranks import OPTIONS
from cgcheck.core.spec import DRAFT_MODEL, Setup
from cgcheck.core.user_model import text_key, text_of

_DRAFTS, _ADAPTERS, _ADAPTER_RANK = 3, 2, 8
_CACHES = {
    "fp8": "fp8",
    "fp8-ds-mla": "fp8_ds_mla",
    "fp8-per-token": "fp8_per_token_head",
    "int8": "int8_per_token_head",
    "int4": "int4_per_token_head",
}
_RANKS = {"tp": "tensor", "dcp": "decode_context", "pcp": "prefill_context", "dp": "data"}
COMPILERS = {"compiled": "eager", "inductor": "inductor"}
_TAKE_ANY_HEADS = ("llama", "mistral", "gemma2", "granite_swa", "qwen3_moe")
"""Model types in which no other value depends on `head_dim`."""


class Misfit(ValueError):
    """A setup cannot have a feature."""


class _Feature(NamedTuple):
    kind: str
    add: Callable[[Setup, str], Setup]


def with_features(setup: Setup, names: Iterable[str]) -> Setup:
    """Whether vLLM takes the result is for vLLM to say. The order of `names` does not matter."""
    for name in filter(set(names).__contains__, FEATURES):
        kind, add = FEATURES[name]
        if (held := features_of(setup).get(kind)) and (kind != "head size" or held == name):
            raise Misfit(f"it cannot get {name}, since it has {held}")
        setup = add(setup, name)
    return setup


def can_have(setup: Setup, names: Iterable[str]) -> bool:
    try:
        return bool(with_features(setup, names))
    except Misfit:
        return False


def features_of(setup: Setup) -> dict[str, str]:
    """By kind. One that the setup leaves to vLLM is absent."""
    text, options, ranks = text_of(setup.model), setup.options, setup.ranks
    cache = options.get("kv_cache_dtype", "auto")
    sizes = {short: getattr(ranks, kind) for short, kind in _RANKS.items()}
    sizes["tp"] //= sizes["dcp"]
    found = {
        "head size": "head_dim" in text and f"heads{text['head_dim']}",
        "cache": cache != "auto" and next((n for n, c in _CACHES.items() if c == cache), cache),
        "block size": options.get("block_size") and f"block{options['block_size']}",
        "ranks": "-".join(f"{short}{size}" for short, size in sizes.items() if size > 1),
        "drafter": setup.drafts and _drafter_of(setup),
        "adapters": setup.adapters and "lora",
        "compiler": next((n for n, c in COMPILERS.items() if c == setup.compiler), None),
        "scheduler": setup.vllm_scheduler and "served",
        "sleep": options.get("enable_sleep_mode") and "sleep",
    }
    return {kind: str(name) for kind, name in found.items() if name}


def _drafter_of(setup: Setup) -> str:
    if not setup.drafter:
        return "drafts"
    return "drafter" if setup.has_draft_model else str(setup.speculation["method"])


def _with_model(setup: Setup, **values: Any) -> Setup:
    text = text_of(setup.model) | values
    key = text_key(setup.model)
    return replace(setup, model=setup.model | {key: text} if key else text)


def _with_options(setup: Setup, **options: Any) -> Setup:
    return replace(setup, options=setup.options | options)


def _in_16_bits(setup: Setup) -> Setup:
    return replace(setup, dtype="float16") if setup.dtype == "float32" else setup


def _number(name: str) -> int:
    return int(re.sub(r"\D", "", name))


def _heads(setup: Setup, name: str) -> Setup:
    if setup.model.get("model_type") not in _TAKE_ANY_HEADS:
        raise Misfit(f"only these types of model get {name}: {', '.join(_TAKE_ANY_HEADS)}")
    return _with_model(setup, head_dim=_number(name))


def _cache(setup: Setup, name: str) -> Setup:
    return _with_options(setup, kv_cache_dtype=_CACHES[name])


def _ranks(setup: Setup, name: str) -> Setup:
    text = text_of(setup.model)
    if name == "dp2" and not any("experts" in key and text[key] for key in text):
        raise Misfit("without experts, data-parallel ranks are engines of their own")
    if name == "dcp2":  # Its ranks share out a cache that they would otherwise each hold whole.
        setup = _with_options(setup, tensor_parallel_size=2)
        if not text.get("kv_lora_rank"):
            setup = _with_model(setup, num_key_value_heads=1)
    return _with_options(setup, **{OPTIONS[_RANKS[name[:-1]]]: 2})


def _drafter(setup: Setup, name: str) -> Setup:
    """One layer of a Llama, with the sizes of its target."""
    if name == "drafts":
        return replace(setup, drafts=_DRAFTS)
    target = text_of(setup.model)
    if "head_dim" not in target or setup.dictated or setup.sparse:
        raise Misfit(f"the attention of {name} could not run on this model's backend")
    shared = ["hidden_size", "vocab_size", "max_position_embeddings", "head_dim"]
    shared += ["num_attention_heads", "num_key_value_heads"]
    config = {key: target[key] for key in shared if key in target}
    config |= {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 64}
    layers = target["num_hidden_layers"]
    own: dict[str, dict[str, Any]] = {
        "drafter": {},
        "eagle": {"architectures": ["EagleLlamaForCausalLM"]},
        "eagle3": {
            "architectures": ["Eagle3LlamaForCausalLM"],
            "draft_vocab_size": target["vocab_size"],
            "eagle_aux_hidden_state_layer_ids": [0, layers // 2, layers],
        },
        "dflash": {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": 1 + _DRAFTS,
            "num_target_layers": layers,
            "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, layers - 1]},
        },
    }
    method = {"method": DRAFT_MODEL if name == "drafter" else name}
    return replace(setup, drafts=_DRAFTS, drafter=config | own[name], speculation=method)


def _lora(setup: Setup, name: str) -> Setup:
    if setup.no_reference:
        raise Misfit(f"{name} needs a model that Transformers builds, to draw adapters for")
    options = {"enable_lora": True, "max_loras": _ADAPTERS, "max_lora_rank": _ADAPTER_RANK}
    return _with_options(_in_16_bits(setup), **options)


def _kind(kind: str, names: Iterable[str], add: Callable[[Setup, str], Setup]) -> dict[str, Any]:
    return dict.fromkeys(names, _Feature(kind, add))


FEATURES: dict[str, _Feature] = {
    **_kind("head size", (f"heads{size}" for size in (64, 96, 128, 256)), _heads),
    **_kind("cache", _CACHES, _cache),
    **_kind(
        "block size",
        (f"block{size}" for size in (16, 32, 64, 128, 256)),
        lambda setup, name: _with_options(setup, block_size=_number(name)),
    ),
    **_kind("ranks", (f"{short}2" for short in _RANKS), _ranks),
    **_kind("drafter", ("drafts", "drafter", "eagle", "eagle3", "dflash"), _drafter),
    **_kind("adapters", ["lora"], _lora),
    **_kind("compiler", COMPILERS, lambda setup, name: replace(setup, compiler=COMPILERS[name])),
    **_kind("scheduler", ["served"], lambda setup, _: replace(setup, vllm_scheduler=True)),
    **_kind("sleep", ["sleep"], lambda setup, _: _with_options(setup, enable_sleep_mode=True)),
}
"""In the order in which they are added: a drafter takes its heads from the finished model."""
