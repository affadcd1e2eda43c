"""Makes a published config small, and keeps its attention geometry and its kinds of layer."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models import ModelRegistry

from harness.core.errors import BadInput
from harness.core.user_model import CODE, ShrunkModel, UserModel
from harness.engine.models.weights import build_model

_MOST_PARAMETERS, _MOST_LAYERS = 400_000_000, 500
_VOCABULARY, _WIDTH, _EXPERTS = 512, 256, 4
_WIDE = 1024
_WIDTHS = (
    *("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "block_ff_dim"),
    *("intermediate_size_mlp", "moe_intermediate_size", "shared_intermediate_size"),
    "shared_expert_intermediate_size",
)
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_ABOUT_WEIGHTS = ("quantization_config", "dtype", "torch_dtype", "architectures", "_name_or_path")
_NOT_GEOMETRY = ("_", "training", "hidden_size", "embed_dim", "layer_id", "kv_shared_layer_index")


class _Candidate:
    """A config, and its model without weights."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        with torch.device("meta"):
            self.module = build_model(values)
        self.config = self.module.config
        count = self.config.num_hidden_layers
        lists = (m for m in self.module.modules() if isinstance(m, torch.nn.ModuleList))
        layers = next((found for found in lists if len(found) == count), None)
        if layers is None:
            raise ValueError(f"it has no list of {count} layers")
        types = getattr(self.config, "layer_types", None) or [""] * count
        self.kinds = [(kind, *_geometry(layer)) for kind, layer in zip(types, layers, strict=True)]

    def get(self, key: str) -> Any:
        """Where layers differ in a value, Transformers refuses to give one for all."""
        try:
            return getattr(self.config, key, None)
        except Exception:
            return getattr(self.config.per_layer_config[0], key, None)

    def changed(self, changes: dict[str, Any]) -> "_Candidate | None":
        """None if the changes break the model, or touch what has to be kept."""
        spelt = {self.config.attribute_map.get(key, key): new for key, new in changes.items()}
        kept = {key: value for key, value in self.values.items() if key not in changes}
        try:
            model = _Candidate(kept | spelt)
        except Exception:
            return None
        return model if set(model.kinds) == set(self.kinds) else None


def shrink_config(own: UserModel) -> ShrunkModel:
    values, changes = _text_model(own)
    try:
        published = model = _Candidate(values)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise BadInput(f"Transformers cannot build it, so it has no reference: {cause}") from None
    model = next(filter(None, map(model.changed, _fewer_layers(model))), model)
    for attempt in _narrower(model):
        model = model.changed(attempt) or model
    sizes = ("num_hidden_layers", "hidden_size", "vocab_size", *_WIDTHS, *_EXPERT_COUNTS)
    changes += {
        published.config.attribute_map.get(key, key): f"{key} {old or 'default'} -> {new}"
        for key in (*sizes, "num_experts_per_tok")
        if (old := published.get(key)) != (new := model.get(key))
    }.values()
    parameters = sum(weight.numel() for weight in model.module.parameters())
    if parameters > _MOST_PARAMETERS:
        raise BadInput(
            f"it cannot be shrunk below {parameters:,} parameters without changing its attention "
            f"or its kinds of layer, and the limit is {_MOST_PARAMETERS:,}"
        )
    stated = str(own.config.get("dtype") or own.config.get("torch_dtype"))
    modules = list(model.module.modules())
    return ShrunkModel(
        model.values,
        tuple(changes),
        "float16" if stated == "float16" else "bfloat16",
        _max_length(model),
        parameters,
        _cache_bytes_a_token(model),
        attends=any("Attention" in type(module).__name__ for module in modules),
        recurrent=_recurrent_backends(type(model.module).__name__),
        sinks=any(isinstance(getattr(module, "sinks", None), torch.Tensor) for module in modules),
    )


def _text_model(own: UserModel) -> tuple[dict[str, Any], list[str]]:
    """Refuses what has no reference, before any of it is built."""
    values, changes = dict(own.config), []
    if values.get("quantization_config"):
        changes.append("no quantization")
    text = values.get("text_config")
    if not own.code and isinstance(text, dict) and isinstance(text.get("model_type"), str):
        values = dict(text)
        changes.append("only its text model")
    kind = values["model_type"]
    if own.code:
        values[CODE] = own.code
    elif values.pop("auto_map", None) and kind not in transformers.CONFIG_MAPPING:
        raise BadInput(
            f"the model type {kind!r} needs the model's own Python files. If you trust them, keep "
            "them beside its config and pass --trust-remote-code"
        )
    elif kind not in transformers.CONFIG_MAPPING:
        version = transformers.__version__
        raise BadInput(f"Transformers {version} has no model type {kind!r}, so it has no reference")
    else:
        _check_decoder(values)
    for key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers"):
        if isinstance(value := values.get(key), int) and value > _MOST_LAYERS:
            raise BadInput(f"`{key}` is {value}, and the limit is {_MOST_LAYERS}")
    return {key: value for key, value in values.items() if key not in _ABOUT_WEIGHTS}, changes


def _check_decoder(values: dict[str, Any]) -> None:
    """Transformers can make a decoder of BERT or BART, which is not the model that is served."""
    config = transformers.CONFIG_MAPPING[values["model_type"]]
    causal = config in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not causal or config in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise BadInput(f"{values['model_type']!r} is not a decoder-only language model")


def _geometry(layer: torch.nn.Module) -> Iterator[object]:
    """The modules that know their layer's index are those that use the cache."""
    for name, module in layer.named_modules():
        if name and getattr(module, "layer_idx", None) is not None:
            yield type(module).__name__
            for key, value in sorted(vars(module).items()):
                if isinstance(value, int | str | None) and not key.startswith(_NOT_GEOMETRY):
                    yield key, value


def _fewer_layers(model: _Candidate) -> Iterator[dict[str, Any]]:
    """Ever longer runs of the first layers, from the shortest that has all kinds."""
    count = len(model.kinds)
    for kept in range(max(2, 1 + max(map(model.kinds.index, model.kinds))), count):
        lists = {
            key: value[:kept]
            for key, value in model.values.items()
            if isinstance(value, list | str) and len(value) == count and key != "model_type"
            if isinstance(value, list) or "pattern" in key
        }
        yield {"num_hidden_layers": kept} | lists


def _narrower(model: _Candidate) -> Iterator[dict[str, Any]]:
    if model.config.vocab_size > _VOCABULARY:
        ids = {key: 0 for key in model.config.to_dict() if key.endswith("_token_id")}
        vocabularies = (key for key in model.config.to_dict() if key.startswith("vocab_size"))
        yield ids | dict.fromkeys(vocabularies, _VOCABULARY)
    for key in _WIDTHS:
        width = getattr(model.config, key, 0)
        if width is None or (isinstance(width, int) and width > _WIDTH):
            yield {key: _WIDTH}
    for key in _EXPERT_COUNTS:
        if isinstance(count := model.get(key), int) and count > 1:
            # With every expert active, rounding cannot send a token to another one.
            groups = {name: 1 for name in ("n_group", "topk_group") if model.get(name)}
            yield {key: min(count, _EXPERTS), "num_experts_per_tok": min(count, _EXPERTS)} | groups
    # Where the config does not state the size of a head, vLLM works it out from the hidden size.
    stated = model.config.to_dict()
    heads = model.get("num_attention_heads")
    if heads and (stated.get("head_dim") or stated.get("qk_nope_head_dim")):
        narrow = 16 * heads
        if model.config.hidden_size > max(narrow, _WIDE):
            head = {"head_dim": stated["head_dim"]} if stated.get("head_dim") else {}
            yield {"hidden_size": narrow * max(1, _WIDE // 2 // narrow)} | head


def _max_length(model: _Candidate) -> int | None:
    """Beyond its original length, LongRoPE is applied by another rule in vLLM."""
    rope = model.get("rope_parameters") or {}
    original = rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings")
    length = original or model.get("max_position_embeddings")
    return length if isinstance(length, int) and length > 0 else None


def _cache_bytes_a_token(model: _Candidate) -> int:
    heads = model.get("num_attention_heads") or 1
    size = model.get("head_dim") or model.config.hidden_size // heads
    values = 2 * (model.get("num_key_value_heads") or heads) * size
    if rank := model.get("kv_lora_rank"):
        values = rank + model.config.qk_rope_head_dim
    return int(2 * values * len(model.kinds))


def _recurrent_backends(architecture: str) -> tuple[str, ...]:
    """Those of the recurrent layers that the module of vLLM's model uses."""
    if architecture not in ModelRegistry.models:
        return ()
    module = sys.modules[ModelRegistry.models[architecture].load_model_cls().__module__]
    classes: Iterator[Any] = (value for value in vars(module).values() if isinstance(value, type))
    layers = (cls for cls in classes if issubclass(cls, MambaBase) and cls is not MambaBase)
    return tuple(sorted({layer.mamba_type.fget(None).name for layer in layers}))
