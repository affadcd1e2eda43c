"""What an engine is made from, and which mode vLLM promises for each of its steps."""

from typing import Any, Literal

from msgspec import Struct

from harness.scenario import Step

Mode = Literal["eager", "piecewise", "full"]
GraphConfig = Literal["NONE", "PIECEWISE", "FULL_AND_PIECEWISE", "FULL"]
Claim = Literal["NEVER", "UNIFORM_SINGLE_TOKEN_DECODE", "UNIFORM_BATCH", "ALWAYS"]
MODES: tuple[Mode, ...] = ("eager", "piecewise", "full")


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    cache_tokens: int
    capture_sizes: tuple[int, ...]


class Setup(Struct, frozen=True):
    """A model and the options that it is served with."""

    name: str
    model: dict[str, Any]
    dtype: str
    limits: Limits
    options: dict[str, Any]


class EngineSpec(Struct, frozen=True):
    backend: str
    setup: Setup
    graphs: GraphConfig

    @property
    def id(self) -> str:
        return f"{self.backend}/{self.setup.name}/{self.graphs}"

    @property
    def mode(self) -> Mode:
        """The mode of this engine's cases."""
        if self.graphs == "NONE":
            return "eager"
        return "piecewise" if self.graphs == "PIECEWISE" else "full"


def promised_mode(engine: EngineSpec, claim: Claim, step: Step) -> Mode:
    """Worked out from the configuration alone, so that a faulty dispatcher cannot bend it."""
    if engine.graphs == "NONE" or step.tokens > max(engine.setup.limits.capture_sizes):
        return "eager"
    if engine.graphs == "PIECEWISE":
        return "piecewise"
    if claim == "NEVER":
        # Breakable graphs are not compiled piecewise, so vLLM has nothing to fall back on.
        return "eager"
    if step.kind == "decode" or (engine.graphs == "FULL" and claim == "ALWAYS"):
        return "full"
    return "piecewise" if engine.graphs == "FULL_AND_PIECEWISE" else "eager"


def unclaimed(engine: EngineSpec, claim: Claim, step: Step) -> str | None:
    """Why `step` is not promised the mode of the engine's cases, if it is not."""
    if promised_mode(engine, claim, step) == engine.mode:
        return None
    largest = max(engine.setup.limits.capture_sizes)
    if step.tokens > largest:
        return f"the last step has {step.tokens} tokens, and the largest graph takes {largest}"
    return f"no FULL graph for a {step.kind} batch: the builder declares AttentionCGSupport.{claim}"
