"""The classes in vLLM's registry, and a config for each from the defaults of its config class."""

import difflib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.model_executor.models import ModelRegistry, registry
from vllm.transformers_utils import configs
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from cgcheck.core.errors import BadInput
from cgcheck.core.spec import merged
from cgcheck.core.user_model import text_of

_TASK = re.compile(r"(For[A-Z]\w+|LMHeadModel|LMModel|Model)$")


def architectures() -> tuple[str, ...]:
    """Those that can be served alone. A drafter or a generic class needs another model's config."""
    others = {*registry._SPECULATIVE_DECODING_MODELS, *registry._TRANSFORMERS_BACKEND_MODELS}
    return tuple(sorted(set(ModelRegistry.models) - others))


def default_config(name: str, stated: dict[str, Any]) -> dict[str, Any]:
    """`stated` goes over the defaults. With a `model_type`, it is the whole config."""
    if name not in ModelRegistry.models:
        close = difflib.get_close_matches(name, architectures(), n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise BadInput(f"it is neither a folder nor a class in vLLM's registry.{hint}")
    if name not in architectures():
        raise BadInput("it has no config of its own; give that of a model which uses it")
    if "model_type" not in stated:
        own = {key: value for key, value in stated.items() if key != "defaults"}
        stated = merged(_defaults(stated.get("defaults", name)), own)
    return stated | {"architectures": [name]}


def _defaults(name: str) -> dict[str, Any]:
    if not (kind := next((c for each in _aliases(name) for c in _config_classes(each)), None)):
        raise BadInput("neither vLLM nor Transformers has its config class; give a config")
    try:
        config: dict[str, Any] = json.loads(kind().to_json_string(use_diff=False))
    except Exception as error:
        raise BadInput(f"{kind.__name__} has no usable defaults: {error}") from None
    text = text_of(config)
    heads, width = text.get("num_attention_heads"), text.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int):  # A published config states these.
        usual = {"num_key_value_heads": heads, "head_dim": width // heads}
        text |= {key: value for key, value in usual.items() if text.get(key, value) is None}
    return config


def _aliases(name: str) -> list[str]:
    """The name itself, and then the others that vLLM serves with the same class of its own."""
    own = ModelRegistry.models[name]
    generic = name in registry._TRANSFORMERS_SUPPORTED_MODELS
    return [name, *(n for n, each in ModelRegistry.models.items() if each == own and not generic)]


def _config_classes(name: str) -> Iterator[Any]:
    """By a like name, and by Transformers' tables. vLLM's own class for a type comes first."""
    wanted = _plain(f"{_TASK.sub('', name)}Config")
    tables = (t for key, t in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w+_NAMES", key))
    named = ((k, [own] if isinstance(own, str) else own) for t in tables for k, own in t.items())
    # Transformers serves several types with a class such as Llama's.
    kinds = [_of_type(kind) for kind, classes in named if name in classes]
    yield from sorted(kinds, key=lambda kind: _plain(kind.__name__) != wanted)
    yield from (getattr(configs, own) for own in configs.__all__ if _plain(own) == wanted)
    yield from (_of_type(k) for k, own in CONFIG_MAPPING_NAMES.items() if _plain(own) == wanted)
    for base in ModelRegistry.models[name].load_model_cls().__mro__:
        known = vars(sys.modules[base.__module__]).items()
        yield from (value for own, value in known if _plain(own) == wanted)


def _of_type(kind: str) -> Any:
    return (_CONFIG_REGISTRY if kind in _CONFIG_REGISTRY else transformers.CONFIG_MAPPING)[kind]


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
