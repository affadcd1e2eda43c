"""Finds the language model in a published config, and the class that vLLM serves it with."""

import json
import tempfile
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import ModelRegistry
from vllm.transformers_utils.config import get_config

from cgcheck.core.errors import BadInput
from cgcheck.core.user_model import CODE, UserModel, text_key
from cgcheck.engine.models.folders import write_config
from cgcheck.engine.models.loading import is_known_type

_MOST_LAYERS = 500
_POSITIONS, _MOST_POSITIONS = "max_position_embeddings", 1 << 18
_MOST_STRETCHED_POSITIONS = 1 << 22
_CAUSAL: dict[str, str] = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MASKED: dict[str, str] = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
_ABOUT_WEIGHTS = ("quantization_config", "dtype", "torch_dtype", "_name_or_path")


def served_part(own: UserModel, scratch: Path) -> UserModel:
    """Of an omni model, vLLM serves only the thinker."""
    if "thinker_config" not in own.config:
        return own
    write_config(own.config, folder := Path(tempfile.mkdtemp(dir=scratch)))
    parsed = get_config(folder, trust_remote_code=False)
    return replace(own, config=json.loads(parsed.to_json_string(use_diff=False)))


def language_models(own: UserModel) -> list[tuple[dict[str, Any], list[str]]]:
    """The configs to try, each with what it lacks. Refuses what it can before any is built.

    A text model that stands alone gets Transformers as a truth, unless the class was asked for.
    """
    values, changes = dict(own.config), []
    key = text_key(values)
    text = dict(values[key]) if key else values
    for name in ("num_hidden_layers", "num_layers", "n_layer", "n_layers"):
        if isinstance(count := text.get(name), int) and count > _MOST_LAYERS:
            raise BadInput(f"`{name}` is {count}, and the limit is {_MOST_LAYERS}")
    if _has_too_many_positions(text):
        changes.append(f"{_POSITIONS} {text[_POSITIONS]} -> {_MOST_POSITIONS}")
        text[_POSITIONS] = _MOST_POSITIONS
    if isinstance(count := text.get(_POSITIONS), int) and count > _MOST_STRETCHED_POSITIONS:
        raise BadInput(f"`{_POSITIONS}` is {count}, and the limit is {_MOST_STRETCHED_POSITIONS}")
    found = []
    if key:
        values[key] = text = without_weights(text)
        if not own.code and _architecture(text) in ModelRegistry.models:
            found.append((text, [*changes, "only its text model"]))
        changes.append("without its encoders")
    found.insert(0 if own.from_defaults else len(found), (values, changes))
    if not (served := [(config, lacks) for each, lacks in found if (config := _served(each, own))]):
        raise BadInput(_why_not_served(values))
    return served


def _served(values: dict[str, Any], own: UserModel) -> dict[str, Any] | None:
    if not (architecture := _architecture(values) or _own_class(values, own)):
        return None
    values = without_weights(values) | {"architectures": [architecture]}
    if own.code:
        return values | {CODE: own.code}
    values.pop("auto_map", None)
    return values


def _has_too_many_positions(text: dict[str, Any]) -> bool:
    """vLLM makes a table of them all. Other kinds of RoPE than these depend on their number."""
    rope, count = text.get("rope_parameters") or text.get("rope_scaling"), text.get(_POSITIONS)
    kind = rope.get("rope_type") if isinstance(rope, dict) else "default"
    return kind in ("default", "llama3") and isinstance(count, int) and count > _MOST_POSITIONS


def without_weights(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _ABOUT_WEIGHTS}


def _architecture(values: dict[str, Any]) -> str | None:
    """The stated one if vLLM has it, and else Transformers' for the type."""
    for name in stated_classes(values):
        if name in ModelRegistry.models:
            return name
    kind = str(values.get("model_type"))
    # Transformers can make a decoder of BERT or BART, which is not the model that is served.
    return None if kind in _MASKED else _CAUSAL.get(kind)


def _own_class(values: dict[str, Any], own: UserModel) -> str:
    classes = values.get("auto_map") if own.code else None
    path = classes.get("AutoModelForCausalLM", "") if isinstance(classes, dict) else ""
    return str(path).rpartition(".")[2]


def stated_classes(values: dict[str, Any]) -> list[str]:
    names = values.get("architectures")
    return list(map(str, names)) if isinstance(names, list) else []


def _why_not_served(values: dict[str, Any]) -> str:
    kind = values["model_type"]
    if "thinker_config" in values:
        return "an omni model is checked only with a release of vLLM that reads its thinker alone"
    if is_known_type(kind) or any(name in ModelRegistry.models for name in stated_classes(values)):
        return f"vLLM has no class for {' or '.join(stated_classes(values)) or repr(kind)}"
    if values.get("auto_map"):
        return (
            f"vLLM has no model of the type {kind!r} without the model's own Python files. If you "
            "trust them, keep them beside its config and pass --trust-remote-code"
        )
    return f"neither vLLM nor Transformers has a model of the type {kind!r}"
