"""What an engine is made from."""

from typing import Any, Literal, get_args

from msgspec import Struct

from harness.core.limits import Limits
from harness.core.step import Step

Mode = Literal["eager", "piecewise", "full"]
GraphConfig = Literal["NONE", "PIECEWISE", "FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "FULL"]
Compiler = Literal["none", "eager", "inductor"]
GraphSupport = Literal["NEVER", "UNIFORM_SINGLE_TOKEN_DECODE", "UNIFORM_BATCH", "ALWAYS"]
MODES: tuple[Mode, ...] = ("eager", "piecewise", "full")


def least_support(*levels: GraphSupport) -> GraphSupport:
    return min(levels, key=get_args(GraphSupport).index, default="ALWAYS")


class Setup(Struct, frozen=True):
    """A model and the options that it is served with."""

    name: str = ""
    model: dict[str, Any] = {}
    dtype: str = "bfloat16"
    limits: Limits = Limits()
    options: dict[str, Any] = {}
    drafts: int = 0
    drafter: dict[str, Any] | None = None
    """The model that proposes the drafts. Without one, vLLM looks for n-grams."""
    compiler: Compiler = "none"
    """The backend of torch.compile. Without one, piecewise graphs are breakable graphs."""
    vllm_scheduler: bool = False
    """vLLM's scheduler picks the batches, and a scenario only says when requests arrive."""
    recurrent: str | None = None
    """The backend under test, where the model's layers dictate it."""
    images: bool = False
    """Its prompts have images, which the model is given as embeddings."""
    quantized: bool = False
    """Its weights have the quantization of the user's checkpoint."""
    sinks: bool = False
    sparse: bool = False
    dictated: tuple[str, ...] = ()
    """The attention backends that its layers take without asking vLLM's selector."""
    most_support: GraphSupport = "ALWAYS"
    """That of the builders which the model puts around or beside any backend."""
    also_runs: tuple[str, ...] = ()
    """The recurrent backends of a user's model, which run beside any backend under test."""
    has_piecewise_engine: bool = True
    """Without one, its engines with decode graphs also take mixed and prefill scenarios."""
    no_reference: str = ""
    """Why Transformers has no part in this model. Its weights are then drawn in vLLM's own."""


class EngineSpec(Struct, frozen=True):
    backend: str
    setup: Setup
    graphs: GraphConfig

    @property
    def id(self) -> str:
        return f"{self.backend}/{self.setup.name}/{self.graphs}"

    @property
    def mode(self) -> Mode:
        """The mode of its graphs."""
        if self.graphs == "NONE":
            return "eager"
        return "piecewise" if self.graphs == "PIECEWISE" else "full"

    def mode_of(self, last: Step) -> Mode:
        """That of a case which ends in this step. Decode graphs leave other batches to another."""
        if last.uniform == 1 + self.setup.drafts:
            return self.mode
        others: dict[str, Mode] = {"FULL_AND_PIECEWISE": "piecewise", "FULL_DECODE_ONLY": "eager"}
        return others.get(self.graphs, self.mode)


class ReleaseRules(Struct, frozen=True):
    """Those of vLLM's promises that depend on its release."""

    decodes_prompt_tokens: bool = True
    """One prompt token on a context counts as a decode."""
    narrows_wide_graphs: bool = True
    """A decode graph for more than max_num_seqs requests is captured at that many, not dropped."""
