"""The model of `--model`: its config as published, and what is left of it once it is shrunk."""

from typing import Any, Literal

from msgspec import Struct

from cgcheck.core.spec import GraphSupport

CODE = "cgcheck_code"
"""The key of a config under which a model's own Python files travel."""
_TEXT_KEYS = ("text_config", "llm_config", "language_config")


def text_key(values: dict[str, Any]) -> str | None:
    """Where a multimodal config has that of its text model."""
    return next((key for key in _TEXT_KEYS if isinstance(values.get(key), dict)), None)


def text_of(config: dict[str, Any]) -> dict[str, Any]:
    return config[key] if (key := text_key(config)) else config


class UserModel(Struct, frozen=True):
    given: str
    """As the user wrote it."""
    name: str
    config: dict[str, Any]
    code: dict[str, str] = {}
    """Its own Python files, if the user trusts them."""
    cache_dtype: str = "auto"
    """vLLM keeps some types out of the outer layers, so it bears on how many must stay."""


class Quantized(Struct, frozen=True):
    """A model with its checkpoint's quantization."""

    config: dict[str, Any]
    moe_backend: str


Part = Literal["images", "quantization"]


class ShrunkModel(Struct, frozen=True):
    config: dict[str, Any]
    changes: tuple[str, ...]
    dtype: str
    max_length: int | None
    parameters: int
    cache_bytes_a_token: int
    attends: bool
    recurrent: tuple[str, ...]
    """The backends that its recurrent layers dictate."""
    sinks: bool
    sparse: bool
    fixed_backends: tuple[str, ...]
    most_support: GraphSupport
    no_reference: str
    """Why Transformers cannot judge it."""
    with_images: dict[str, Any] | None = None
    """The config of the multimodal model around it."""
    quantized: Quantized | None = None
    state_bytes: int = 0
    """Of one request, in all recurrent layers."""
    lacks: dict[Part, str] = {}
    """What the published model has and this one could not get, and why."""
