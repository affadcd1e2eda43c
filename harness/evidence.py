"""What an engine's process records. Plain data: the checks need neither a GPU nor vLLM."""

from typing import Literal

from msgspec import Struct

from harness.promise import Role
from harness.scenario import Step
from harness.spec import Claim, Mode

NOT_FINITE = 1e9
"""Stands for the error of a row that holds NaN or infinity, which JSON cannot spell."""


class View(Struct, frozen=True):
    """Where a tensor is and how it is laid out."""

    address: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str


class Field(Struct, frozen=True, omit_defaults=True):
    """One tensor of the metadata, as built for the capture and as built for this step."""

    layer: str
    name: str
    captured: View | None = None
    live: View | None = None
    read_by: tuple[str, ...] = ()
    """The kernels and copies of the replayed graphs that hold an address in `captured`."""
    still_passed: bool = False
    """The captured memory is among this step's tensors, under another name."""
    still_equal: bool = False
    """The captured memory is still passed, and holds the values of `live`."""


class RowError(Struct, frozen=True):
    """The worst token of one request in one step. The error is |row - truth| / |truth|."""

    request: int
    token: int
    error: float


class StepEvidence(Struct, omit_defaults=True):
    label: str
    step: Step
    dispatched: Mode
    replayed: tuple[Mode, ...]
    """The kinds of graph that really were replayed."""
    padded_requests: int
    padded_tokens: int
    fields: tuple[Field, ...] = ()
    against_eager: tuple[RowError, ...] = ()
    against_reference: tuple[RowError, ...] = ()
    role: Role = "target"

    @property
    def padded(self) -> bool:
        return self.padded_tokens > self.step.tokens or self.padded_requests > len(
            self.step.queries
        )


class EngineFacts(Struct, frozen=True):
    """What a started engine says about itself."""

    claim: Claim
    resolved_graphs: str
    noise: float
    """The largest row error that rounding alone causes in the reference model."""


class Mishap(Struct, frozen=True):
    """Why an engine stopped. `error` means that vLLM's code under test is not to blame."""

    kind: Literal["capture-failed", "crash", "hang", "error"]
    during: str
    cause: str
    log: str = ""


class Evidence(Struct):
    """All that is known about one case. Without `facts`, the engine did not start."""

    facts: EngineFacts | None = None
    steps: list[StepEvidence] = []
    mishap: Mishap | None = None
