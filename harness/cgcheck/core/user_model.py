"""The model of `--model`: its config as published, and what is left of it once it is shrunk."""

import re
from typing import Any, Literal

from msgspec import Struct

from cgcheck.core.errors import BadInput
from cgcheck.core.spec import GraphSupport, ModelKind

CODE = "cgcheck_code"
"""The key of a config under which a model's other files travel, such as its Python code."""
REAL = "`cgcheck diagnose --real` checks the deployment itself, with its weights and all its flags."
_TEXT_KEYS = ("text_config", "llm_config", "language_config")
_SPLIT_BY_RANK = re.compile(
    r"(swa_)?num_(global_)?(attention|key_value)_(heads|groups)|linear_num_\w+_heads|o_groups"
)


def text_key(values: dict[str, Any]) -> str | None:
    """Where a multimodal config has that of its text model."""
    return next((key for key in _TEXT_KEYS if isinstance(values.get(key), dict)), None)


def text_of(config: dict[str, Any]) -> dict[str, Any]:
    return config[key] if (key := text_key(config)) else config


def heads_of_a_rank(text: dict[str, Any], before: int, after: int) -> dict[str, int]:
    """The changes for `after` tensor-parallel ranks, each with the heads of one of `before`."""
    scaled = [key for key, value in text.items() if _SPLIT_BY_RANK.fullmatch(key) and value]
    if not (text.get("head_dim") or text.get("qk_nope_head_dim")):
        # The size of a head follows from the hidden size, which LFM2 states thrice.
        scaled += {"hidden_size", "conv_dim", "block_dim"} & set(text)
    return {key: max(1, text[key] * after // before) for key in scaled if type(text[key]) is int}


class UserModel(Struct, frozen=True):
    given: str
    """As the user wrote it."""
    name: str
    config: dict[str, Any]
    code: dict[str, str] = {}
    """Its own Python files, if the user trusts them."""
    cache_dtype: str = "auto"
    """vLLM keeps some types out of the outer layers, so it bears on how many must stay."""
    pooling: bool = False
    """Its line or its files make a pooling model of it, whatever its class."""
    from_defaults: bool = False
    """`given` is a class in vLLM's registry, and `config` has only what its defaults lack."""
    backends: tuple[str, ...] = ()
    """Those that the user has named. Some models cannot be built with vLLM's first choice."""

    def refused(self, cause: object) -> BadInput:
        """A class of vLLM's registry has no deployment to offer."""
        text = f"--model {self.given}: {cause}"
        return BadInput(text if self.from_defaults else f"{text.rstrip('.')}. {REAL}")


class ListArchitectures(Struct, frozen=True):
    """Asks for the names in vLLM's registry."""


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
    kind: ModelKind = ModelKind()


class Models(Struct, frozen=True):
    """Those that take the place of the matrix's own, by the names of their setups."""

    shrunk: dict[str, ShrunkModel] = {}
    refused: dict[str, str] = {}
    """By class, why an architecture has none."""
    engines: tuple[str, ...] = ()
    """If `--engine` names classes, those of its values that are for these."""

    @property
    def only(self) -> ShrunkModel | None:
        return next(iter(self.shrunk.values())) if len(self.shrunk) == 1 else None
