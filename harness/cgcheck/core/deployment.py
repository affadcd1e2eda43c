"""A `vllm serve` line: as it was written, as vLLM reads it, and as vLLM would run it here."""

from typing import Any

from msgspec import Struct

from cgcheck.core.limits import Limits
from cgcheck.core.spec import Compiler, GraphConfig, Setup
from cgcheck.core.survey import Environment


class ServeLine(Struct, frozen=True):
    arguments: tuple[str, ...]
    """Those after `vllm serve`."""


class Deployment(Struct, frozen=True):
    model: str
    given: dict[str, Any]
    """The engine's arguments that are not at their default, as plain values."""
    beside_the_point: frozenset[str]
    """Those of them that cannot bear on a step, such as how weights are fetched."""
    offline: bool = False
    """It is vLLM's `LLM`, and no server."""


class Speculators(Struct, frozen=True):
    """A drafter's config in the speculators format, for vLLM to translate."""

    config: dict[str, Any]


class MistralParams(Struct, frozen=True):
    """A params.json, for vLLM to translate."""

    config: dict[str, Any]


class Translated(Struct, frozen=True):
    config: dict[str, Any]
    """As Transformers would have it."""
    speculation: dict[str, Any]
    verifier: str


class Gap(Struct, frozen=True):
    """A part of a deployment that its twin lacks."""

    text: str
    flag: str = ""
    """The one with which the line asks for that very part. A twin without it gives no verdict."""


class ResolveTask(Struct, frozen=True):
    setup: Setup
    """With the published model and drafter, and the line's own options."""
    drafter_name: str
    breakable: str | None
    """The user's VLLM_USE_BREAKABLE_CUDAGRAPH, which cgcheck's processes overrule."""
    offline: bool


DeploymentTask = ServeLine | Speculators | MistralParams | ResolveTask


class Resolved(Struct, frozen=True):
    """What vLLM makes of all that the line leaves open."""

    environment: Environment
    package: str
    """The folder that vLLM is imported from."""
    backend: str
    """Empty for a model without attention."""
    other_backends: tuple[str, ...]
    graphs: GraphConfig
    compiler: Compiler
    limits: Limits
    dtype: str
    cache_dtype: str
    prefix_caching: bool
    async_scheduling: bool
    drafts: int
    method: str
    """That of the drafts, if a model makes them."""
    gaps: tuple[Gap, ...]
    too_old: str = ""
    """Why this release of vLLM gets a twin without ranks, a drafter or sleep."""
    may_run_v1: bool = False
    """This release may serve the line with the runner that cgcheck does not check."""
    aligns_chunks: bool = False
    """If the model has recurrent layers, the scheduler splits prompts at the end of a block."""
    lookahead: int = 1
    """The tokens that the drafter reads beyond a prompt chunk."""
    no_connector: str = ""
    """Why this release of vLLM gets a twin without a KV connector."""
