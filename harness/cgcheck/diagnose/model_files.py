"""Reads a deployment's model as vLLM does, from config.json and the files beside it."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from cgcheck.core.deployment import MistralParams
from cgcheck.core.errors import BadInput
from cgcheck.core.files import read_foreign_json, read_text
from cgcheck.core.secrets import hidden
from cgcheck.core.user_model import UserModel, text_of
from cgcheck.planning.user_model import Hub, other_file, read_model
from cgcheck.process.messages import Task
from cgcheck.scenarios.scenario import slug_of

Ask = Callable[[Task], Any]
QUANTIZATION = "quantization_config"
_OF_THE_HUB = ("hf_token", "download_dir")
_OF_A_METHOD = ("quantize_config.json", "quant_config.json")
"""vLLM reads these only for the method that `--quantization` names."""


def read_config(name: str, given: dict[str, Any], own: dict[str, Any], ask: Ask) -> UserModel:
    """`given` are the line's arguments, and `own` has this model's revisions."""
    try:
        return read_model(name, bool(given.get("trust_remote_code")), _hub(given, own))
    except BadInput:
        if not (params := other_file(name, "params.json", _hub(given, own))):
            raise
    config = ask(MistralParams(hidden(read_foreign_json(params))))
    return UserModel(name, slug_of(name.rstrip("/").rpartition("/")[2] or "model"), config)


def with_its_quantization(model: UserModel, name: str, given: dict[str, Any]) -> UserModel:
    if quantization_of(model.config):
        return model
    method = given.get("quantization")
    for file_name in ("hf_quant_config.json", *(_OF_A_METHOD if method else ())):
        if file := other_file(name, file_name, _hub(given, given)):
            stated = {"quant_method": method or "modelopt"} | hidden(read_foreign_json(file))
            return replace(model, config=model.config | {QUANTIZATION: stated})
    return model


def is_made_to_pool(name: str, given: dict[str, Any]) -> bool:
    """A Sentence Transformers model is a pooling model, whatever its architecture."""
    if (runner := given.get("runner", "auto")) != "auto":
        return bool(runner == "pooling")
    modules = other_file(name, "modules.json", _hub(given, given))
    converts = given.get("convert", "auto") not in ("auto", "none")
    return converts or bool(modules and '.Pooling"' in read_text(modules))


def quantization_of(config: dict[str, Any]) -> Any:
    return config.get(QUANTIZATION) or text_of(config).get(QUANTIZATION)


def _hub(given: dict[str, Any], own: dict[str, Any]) -> Hub:
    return Hub(own.get("revision"), own.get("code_revision"), *map(given.get, _OF_THE_HUB))
