"""What is seen of a worker that serves real requests. None of it holds a token."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from cgcheck.core.evidence import Choices, RowError, StepEvidence
from cgcheck.core.finding import Kind
from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec, GraphConfig, Mode, Setup
from cgcheck.core.step import Query, Role, Step, StepId
from cgcheck.core.survey import Environment

SAMPLED = re.compile(r"cgcheck-(batched|alone)-(\d+)-")
"""In the id of a request that `diagnose --real` sends twice: among others, and then alone."""
TOO_NOISY = "the model's own noise cannot be measured, or would hide any fault"
GRAPH_IN_DOUBT = f"the step differs without its graph, and {TOO_NOISY}"
"""After a rerun that was skipped for this reason, `diagnose --real` gives no verdict."""
Truth = Literal["graph", "draft tokens", "compiler", "solo"]
"""What a step is compared with: itself without its graph, itself without torch.compile, or its
requests alone. `draft tokens` stands for `graph` where a drafter's logits cannot be seen."""


class Outputs(NamedTuple):
    """Which steps of a live worker are rerun."""

    every: int = 0
    """One graph step in so many, or none."""
    thorough: bool = False
    """The server is cgcheck's own, so checks may take time and memory."""


class Graph(Struct, frozen=True, order=True):
    """One captured size."""

    of_drafter: bool
    mode: Mode
    adapters: int
    query: int
    """The tokens of each request, if it is for uniform decodes."""
    tokens: int
    requests: int
    """0 for a piecewise graph, which takes any number."""


class Serving(Struct, frozen=True):
    """What a client needs to know, and what another line could change."""

    model: str = ""
    tasks: tuple[str, ...] = ()
    vocabulary: int = 0
    media: tuple[str, ...] = ()
    """The modalities that a request may have, by vLLM's names."""
    data_rank: int = 0
    approximates_prefixes: bool = False
    """After a prefix-cache hit, vLLM rebuilds some layers from the last window alone."""
    graphs: tuple[Graph, ...] = ()
    other_backends: tuple[str, ...] = ()
    tokens_to_evict: int = 0
    """With a KV connector, the GPU's KV cache size: so many new tokens evict every prefix."""


class LiveFacts(Struct, frozen=True):
    environment: Environment
    backend: str
    graphs: GraphConfig
    """The `cudagraph_mode` that vLLM has resolved."""
    limits: Limits
    drafts: int
    engine: EngineSpec | None
    """What decides the mode that a batch is promised. None if more than this rank's batch does."""
    rank: int | None = None
    first_of_its_batch: bool = True
    """Other ranks that get the same batches are not."""
    setup: Setup = Setup()
    choices: Choices = Choices()
    package: str = ""
    """Known bugs are looked up by these three. This is the folder that vLLM is imported from."""
    other_graphs: tuple[str, ...] = ()
    """The source lines that have captured graphs which are not the model's or its drafter's."""
    serving: Serving = Serving()
    """Only a thorough check has it."""


class Comparison(Struct, frozen=True):
    """Of a pass's rows, the one that comes closest to its own tolerance, or goes beyond it."""

    truth: Truth
    role: Role
    worst: RowError
    allowed: float
    wrong: tuple[int, ...] = ()
    """The requests with rows beyond theirs, by their places in the batch."""
    layer: str = ""
    """The first wrong one, if it was found."""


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
    prompt_lengths: Sequence[int] = ()
    before: "LiveBatch | None" = None
    """With a mismatch: the wrong request's previous step, which may have corrupted its cache."""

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

    def rerun(self, batch: LiveBatch, comparison: Comparison) -> None: ...

    def skipped(self, batch: LiveBatch, why: str) -> None:
        """A comparison was due, and could not be made."""

    def replayed(self, graph: Graph, padded: bool) -> None:
        """This and the next three are only for a thorough check."""

    def drafted(self, batch: LiveBatch, role: Role, ran: Mode, graphs: Sequence[Graph]) -> None:
        """`graphs` are those that this pass of the drafter has."""

    def may_die_of(self, kind: Kind) -> None:
        """From now on, a fatal signal such as SIGSEGV is a finding of this kind."""

    def stopped(self, kind: Kind, cause: str, batch: LiveBatch | None) -> None:
        """vLLM has raised an exception that is not the machine's trouble."""

    def save(self, now: bool) -> None:
        """Comes several times a second from a thread of its own, and with `now` at the end."""

    def turned_off(self, cause: str) -> None: ...
