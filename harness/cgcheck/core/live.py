"""What is seen of a worker that serves real requests. None of it holds a token."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from cgcheck.core.evidence import StepEvidence
from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec, Mode
from cgcheck.core.step import Query, Role, Step, StepId
from cgcheck.core.survey import Environment


class LiveFacts(Struct, frozen=True):
    environment: Environment
    backend: str
    graphs: str
    """The `cudagraph_mode` that vLLM has resolved."""
    limits: Limits
    drafts: int
    engine: EngineSpec | None
    """What decides the mode that a batch is promised. None if more than this rank's batch does."""
    rank: int | None = None
    first_of_its_batch: bool = True
    """Other ranks that get the same batches are not."""


class LiveBatch(NamedTuple):
    """One step, in the arrays that the runner has anyway, since a `Step` takes long to make."""

    number: int
    names: Sequence[str]
    """They only tell requests apart, and are never written. A dummy run has none."""
    starts: Sequence[int]
    counts: Sequence[int]
    prompting: Sequence[bool]
    prompts: int
    tokens: int
    dispatched: Mode
    padded_requests: int
    padded_tokens: int

    def step(self) -> Step:
        shapes = enumerate(zip(self.starts, self.counts, self.prompting, strict=True))
        return Step(
            tuple(Query(n, int(at), int(new), not prompt) for n, (at, new, prompt) in shapes)
        )

    def evidence(self, role: Role, rank: int | None) -> StepEvidence:
        step_id = StepId(self.number, role=role, rank=rank)
        return StepEvidence(
            step_id, self.step(), self.dispatched, (), self.padded_requests, self.padded_tokens
        )


class Watcher(Protocol):
    """What the engine's observer tells. Only `stepped` is called at every step."""

    def started(self, facts: LiveFacts) -> None: ...

    def stepped(self, batch: LiveBatch, replayed: bool) -> None: ...

    def compared(self, batch: LiveBatch, evidence: StepEvidence) -> None:
        """A graph's addresses were new, or not those of its last replay."""

    def not_finite(self, batch: LiveBatch) -> None: ...

    def save(self, now: bool) -> None:
        """Comes several times a second from a thread of its own, and with `now` at the end."""

    def turned_off(self, cause: str) -> None: ...
