"""What an engine is made from."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.limits import Limits
from cgcheck.core.ranks import Ranks, ranks_of
from cgcheck.core.step import Query, Role, Step

Mode = Literal["eager", "piecewise", "full"]
GraphConfig = Literal["NONE", "PIECEWISE", "FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL"]
ForcedMode = Literal["eager", "piecewise"]
Compiler = Literal["none", "eager", "inductor"]
GraphSupport = Literal["NEVER", "UNIFORM_SINGLE_TOKEN_DECODE", "UNIFORM_BATCH", "ALWAYS"]
MODES: tuple[Mode, ...] = ("eager", "piecewise", "full")
ONE_MODE: dict[ForcedMode, GraphConfig] = {"eager": "NONE", "piecewise": "PIECEWISE"}
DRAFT_MODEL = "draft_model"
DRAFTS_BY_BATCH = "num_speculative_tokens_per_batch_size"


def least_support(*levels: GraphSupport) -> GraphSupport:
    return min(levels, key=get_args(GraphSupport).index, default="ALWAYS")


def most_support(*levels: GraphSupport) -> GraphSupport:
    return max(levels, key=get_args(GraphSupport).index, default="NEVER")


def merged(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A nested table, such as `attention_config`, keeps the keys that `changes` leaves alone."""
    result = dict(table)
    for key, new in changes.items():
        both = isinstance(old := table.get(key), dict) and isinstance(new, dict)
        result[key] = merged(old or {}, new) if both else new
    return result


Kernel = Literal["FA2", "FA3", "FA4", "XQA", "TRTLLM_GEN", "FP8"]
"""Those among which vLLM picks by the machine. `FP8` are the matrix products in that type."""


class ModelKind(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults are those of a decoder that generates text."""

    attention: Literal["decoder", "encoder_only", "encoder_decoder"] = "decoder"
    """As vLLM's `AttentionType`."""
    pooling: bool = False
    """It embeds, classifies or scores its prompts, and never decodes."""
    whole_prompts: bool = False
    """vLLM never splits a prompt into chunks."""
    token_types: bool = False
    """It tells the two texts of a pair apart, as a BERT reranker does."""

    @property
    def is_plain(self) -> bool:
        return self == ModelKind()

    @property
    def has_audio(self) -> bool:
        """Each request has an input for the encoder, which the decoder attends to."""
        return self.attention == "encoder_decoder"

    def resolved(self, graphs: GraphConfig) -> GraphConfig:
        """vLLM has only one kind of graph for these models."""
        if graphs == "NONE" or self.is_plain:
            return graphs
        return "PIECEWISE" if self.pooling else "FULL_DECODE_ONLY"


class Setup(Struct, frozen=True, dict=True):
    """A model and the options that it is served with."""

    name: str = ""
    model: dict[str, Any] = {}
    dtype: str = "bfloat16"
    limits: Limits = Limits()
    options: dict[str, Any] = {}
    drafts: int = 0
    drafter: dict[str, Any] | None = None
    """The model that proposes the drafts. Without one, vLLM looks for n-grams."""
    speculation: dict[str, Any] = {}
    """Keys of vLLM's `speculative_config`, such as the drafter's `method`."""
    batch_invariant: bool = False
    compiler: Compiler = "none"
    """The backend of torch.compile. Without one, piecewise graphs are breakable graphs."""
    defaults: bool = False
    """vLLM picks the compiler, the kernels and the kind of KV cache, as it does for a server."""
    first_choice: bool = False
    """Unless a backend is asked for, it runs only on the one that vLLM picks."""
    compilation: dict[str, Any] = {}
    """Keys of vLLM's `compilation_config` that leave the mode and the sizes alone."""
    must_fuse: bool = False
    """It is an error if vLLM fuses no attention layer with its output's quantization."""
    vllm_scheduler: bool = False
    """vLLM's scheduler picks the batches, and a scenario only says when requests arrive."""
    recurrent: str | None = None
    """The backend under test, where the model's layers dictate it."""
    kind: ModelKind = ModelKind()
    images: bool = False
    """Its prompts have images, which the model is given as embeddings."""
    tower: bool = False
    """They come as pixels instead, and its vision tower runs them in graphs of its own."""
    quantized: bool = False
    """Its weights have the quantization of the user's checkpoint."""
    sinks: bool = False
    sparse: bool = False
    fixed_backends: tuple[str, ...] = ()
    """The attention backends that its layers take without asking vLLM's selector."""
    most_support: GraphSupport = "ALWAYS"
    """That of the builders which the model puts around or beside any backend."""
    also_runs: tuple[str, ...] = ()
    """The recurrent backends of a user's model, which run beside any backend under test."""
    has_piecewise_engine: bool = True
    """Without one, its engines with decode graphs also take mixed and prefill scenarios."""
    kernel: Kernel | None = None
    """It is about this one, and is left out where vLLM would take another."""
    no_reference: str = ""
    """Why Transformers has no part in this model. Its weights are then drawn in vLLM's own."""

    def changed(self, changes: Mapping[str, Any]) -> "Setup":
        """With these fields. Tables such as `options` keep the keys that `changes` leaves alone."""
        return replace(self, **merged({name: getattr(self, name) for name in changes}, changes))

    @functools.cached_property
    def ranks(self) -> Ranks:
        return ranks_of(self.options)

    @property
    def has_draft_model(self) -> bool:
        """Its drafter is a model of its own, which reads none of the target's hidden states."""
        return bool(self.drafter) and self.speculation.get("method", DRAFT_MODEL) == DRAFT_MODEL

    @property
    def verifies_adaptively(self) -> bool:
        """The runner cuts each request's drafts short on the GPU, to those of the scenario."""
        return bool(self.speculation.get("enable_adaptive_verification"))

    @property
    def adapters(self) -> int:
        """How many LoRA adapters a step may have."""
        most = self.options.get("max_loras", 1) if self.options.get("enable_lora") else 0
        return most if isinstance(most, int) else 0

    @property
    def balances_experts(self) -> bool:
        return bool(self.options.get("enable_eplb"))

    @property
    def has_connector(self) -> bool:
        """Every other request finds its prompt's KV blocks in a KV connector."""
        return "kv_transfer_config" in self.options

    @property
    def embeds_prompts(self) -> bool:
        """Some prompts come as embeddings, in place of tokens."""
        return bool(self.options.get("enable_prompt_embeds"))

    @property
    def fast_prefill(self) -> bool:
        """The layers that share a KV cache compute only the last row of each prompt chunk."""
        return bool(self.options.get("kv_sharing_fast_prefill"))

    def judged(self, query: Query) -> Query:
        """The tokens of a query whose rows vLLM computes in earnest."""
        if self.fast_prefill and not query.decode:
            return Query(query.request, query.end - 1, 1, decode=False)
        return query.without_placeholders

    @property
    def prefix_block(self) -> int:
        """Requests can share multiples of this many tokens. 0 if they cannot, or it is unknown."""
        block = self.options.get("enable_prefix_caching") and self.options.get("block_size")
        return block * self.ranks.decode_context if isinstance(block, int) else 0

    @property
    def takes_pauses(self) -> bool:
        """A reload needs a checkpoint on disk."""
        sleeps = self.options.get("enable_sleep_mode")
        return bool(sleeps) and not (self.no_reference or self.vllm_scheduler)

    @functools.cached_property
    def decode_widths(self) -> dict[int, int]:
        """For each query length that has decode graphs, the most requests that they take."""
        seats = self.limits.max_num_seqs
        changes = (first - 1 for first, *_ in self.speculation.get(DRAFTS_BY_BATCH, ()))
        widths = sorted({seats, *(width for width in changes if 0 < width < seats)})
        return {1 + self.drafts_for(width): width for width in widths}

    def drafts_for(self, requests: int) -> int:
        """How many drafts vLLM asks for in a batch this wide."""
        ranges = sorted(self.speculation.get(DRAFTS_BY_BATCH, ()), reverse=True)
        counts = (count for first, _, count in ranges if first <= requests)
        return min(self.drafts, next(counts, self.drafts))

    def is_full_decode(self, *batches: Step) -> bool:
        """Whether the data-parallel ranks all decode, with as many drafts as vLLM has graphs for.

        An idle rank makes up one decode with all drafts.
        """
        queries = [query for batch in batches for query in batch.queries]
        if self.ranks.prefill_context > 1 and not all(query.decode for query in queries):
            return False
        if self.verifies_adaptively:
            return bool(queries) and all(query.runs_as_decode for query in queries)
        length, *others = {b.uniform if b.queries else 1 + self.drafts for b in batches}
        widest = max(len(batch.queries) for batch in batches)
        return not others and 0 < widest <= self.decode_widths.get(length or 0, 0)


class EngineSpec(Struct, frozen=True):
    backend: str
    setup: Setup
    graphs: GraphConfig
    unnamed: bool = False
    """vLLM is not told the backend, since it picks this one itself."""
    forced: ForcedMode | None = None
    """The highest mode that one case's steps may take. The engine stays the same."""

    @property
    def id(self) -> str:
        return f"{self.backend}/{self.setup.name}/{self.graphs}"

    @property
    def graphs_in_use(self) -> GraphConfig:
        """The configuration that would dispatch as this engine does, with its forced mode."""
        return ONE_MODE[self.forced] if self.forced else self.graphs

    @property
    def mode(self) -> Mode:
        """The mode of its graphs."""
        if self.graphs_in_use == "NONE":
            return "eager"
        return "piecewise" if self.graphs_in_use == "PIECEWISE" else "full"

    def mode_of(self, *last: Step) -> Mode:
        """That of a case which ends in these batches. Decode graphs leave others to another."""
        if self.setup.is_full_decode(*last):
            return self.mode
        others: dict[str, Mode] = {"FULL_AND_PIECEWISE": "piecewise", "FULL_DECODE_ONLY": "eager"}
        return others.get(self.graphs_in_use, self.mode)


class PlainEngine(Struct, frozen=True):
    """What a script needs to start an engine without cgcheck."""

    config: dict[str, Any]
    arguments: dict[str, Any]
    variables: dict[str, str]
    drafter: dict[str, Any] | None = None
    """Its config."""


class DrafterShape(Struct, frozen=True):
    """The passes that a drafter makes after each step. The defaults are a draft model's."""

    roles: tuple[Role, ...] = ("first draft", "later drafts")
    extra_tokens: int = 1
    """What each request has in the first pass, beyond its tokens in the step."""
    parallel_tokens: int = 1
    """What each request has in a pass of parallel drafts."""
    graph_support: GraphSupport = "ALWAYS"
    has_pieces: bool = True
    """False if torch.compile is to cut the pieces, and does not take its model."""
    lookahead: int = 1
    """The tokens that it reads beyond a prompt chunk. Only multi-module MTP reads several."""


class ReleaseRules(Struct, frozen=True):
    """Those of vLLM's promises that depend on its release."""

    decodes_prompt_tokens: bool = True
    """One prompt token on a context counts as a decode."""
    narrows_wide_graphs: bool = True
    """A decode graph for more than max_num_seqs requests is captured at that many, not dropped."""
