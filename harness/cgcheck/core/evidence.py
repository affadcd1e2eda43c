"""What an engine's process records. Plain data: the checks need neither a GPU nor vLLM."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.spec import Compiler, DrafterShape, GraphConfig, GraphSupport, Mode, ReleaseRules
from cgcheck.core.step import Step, StepId

NOT_FINITE = 1e9
"""Stands for the error of a row that holds NaN or infinity, which JSON cannot spell."""
RUNNER = "the runner"
"""Stands for the layer of the runner's own inputs."""
DRAFT_LOGITS = "the cache of draft logits"
"""Stands for a layer. Its blocks are the runner's request slots."""
LOADING, SETTING_UP = "loading the model", "setting up the backend"
"""What an engine does between loading its models and capturing its graphs."""
TOO_NOISY = "so no fault would show"
"""Ends the error of an engine whose rounding is beyond all tolerances."""


class View(Struct, frozen=True):
    """Where a tensor is and how it is laid out."""

    address: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str


class TensorField(Struct, frozen=True, omit_defaults=True):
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
    doubtful: bool = False
    """Each of `read_by` has the address among bytes that may never have been set."""

    @property
    def stayed(self) -> bool:
        return bool(self.captured and self.live and self.captured.address == self.live.address)


class RowError(Struct, frozen=True):
    """The worst token of one request in one step. The error is |row - truth| / |truth|."""

    request: int
    token: int
    error: float


class FreedMemory(Struct, frozen=True):
    """An allocation that a replayed graph was captured with, and that its owner has given up."""

    address: int
    size: int
    held_by: str
    doubtful: bool = False


class CachePosition(Struct, frozen=True):
    """A spot in the cache. A free block has no request, and recurrent state no token."""

    layer: str
    block: int
    request: int | None = None
    token: int | None = None


class StrayWrite(Struct, frozen=True):
    first: CachePosition
    blocks: int
    """How many blocks changed where the step may not write."""


Poison = Literal["padding rows", "unused cache", "the graph pool", "unwritten memory"]


class Leak(Struct, frozen=True):
    """With these poisons, a real row changed, or what the step writes to the cache."""

    poisons: tuple[Poison, ...]
    worst: RowError
    repeatable: bool
    """Some rows change in the same way each time, so chance is not the cause."""
    cache_error: float = 0
    cache_position: CachePosition | None = None
    requests: tuple[int, ...] = ()
    """Those with such rows."""


class ScalarChange(Struct, frozen=True):
    """A number in a layer's metadata that was another at the graph's capture."""

    layer: str
    name: str
    captured: str
    live: str


class LaunchChange(Struct, frozen=True, omit_defaults=True):
    """One way in which a graph differs from a fresh capture of the same step."""

    kind: Literal["value", "float", "hidden scalar", "missing", "extra", "count", "wait"]
    kernel: str = ""
    name: str = ""
    captured: str = ""
    fresh: str = ""


class EagerRerun(Struct, frozen=True, omit_defaults=True):
    """An eager forward on the graph step's own padded metadata, which gave other bits."""

    worst: RowError
    cache_error: float
    cache_position: CachePosition | None
    launch_changes: tuple[LaunchChange, ...] = ()
    scalar_changes: tuple[ScalarChange, ...] = ()
    stale: bool = False
    """A fresh capture has the graph's launches, both are repeatable, and their bits differ."""
    capture_error: str = ""
    """Why the step cannot be captured afresh."""
    frozen: tuple[LaunchChange, ...] = ()
    """The changes that are in the arithmetic, and not in how a kernel splits its work."""


class Inspection(Struct, omit_defaults=True):
    """What the audits and reruns of one step showed."""

    audited: bool = False
    """The cache was compared after all of the step's work."""
    poisoned: bool = False
    """The reruns came to their end."""
    bits_compared: bool = False
    """The graph was held against a forward with its own launches."""
    eager_exception: str = ""
    """What an eager forward has raised on a full graph's padded metadata."""
    bounds_exception: str = ""
    """What it has raised once the metadata had the bounds of the graph's capture."""
    only_padding: bool = False
    """Some rank has no real row in a full graph, so no rank has run an eager forward."""
    repeatable: bool = True
    poison_undecided: bool = False
    """Some rows vary by chance, and never had the same bits with and without poison."""
    rerun_replayed: bool = False
    """The forward that was to be eager replayed a graph."""
    stray: StrayWrite | None = None
    unwritten: CachePosition | None = None
    nonfinite_null_block: str = ""
    """A layer whose null block holds NaN or infinity."""
    nonfinite_padding_rows: int = 0
    leaks: tuple[Leak, ...] = ()
    eager_rerun: EagerRerun | None = None
    stale_lengths: tuple[str, ...] = ()
    """The runner's buffers in which a padding request has kept an earlier step's length."""
    wrong_graphs: tuple[int, ...] = ()
    """The ranks whose graph changes the rows even while all others run eagerly."""


class StaleField(Struct, frozen=True):
    """A tensor at a stable address, parts of which the step has not refilled."""

    layer: str
    name: str
    rows: tuple[int, ...]
    """The first few, along its first axis."""
    row_count: int
    column: int | None
    """Where the values below begin in the first such row, if the tensor has more axes."""
    held: tuple[float, ...]
    wanted: tuple[float, ...]
    source: str
    """What has the wanted values."""
    repairs: bool
    """With them the step is right. If not, they only change its rows."""


class Explanation(Struct, frozen=True):
    """What a second run has shown of a step that went wrong."""

    stale: tuple[StaleField, ...] = ()
    first_wrong_layer: str = ""
    dump: str = ""
    """The file with its tensors."""


class StepEvidence(Struct, omit_defaults=True):
    id: StepId
    step: Step
    dispatched: Mode
    replayed: tuple[Mode, ...]
    """The kinds of graph that really were replayed."""
    padded_requests: int
    padded_tokens: int
    fields: tuple[TensorField, ...] = ()
    against_eager: tuple[RowError, ...] = ()
    against_reference: tuple[RowError, ...] = ()
    freed: tuple[FreedMemory, ...] = ()
    inspection: Inspection | None = None
    unread_nodes: tuple[str, ...] = ()
    """The nodes of the replayed graphs whose addresses cannot be read."""
    repeat_replayed: tuple[Mode, ...] | None = None
    """The kinds of graph that the step's eager repeat replayed, if it had one."""
    against_solo: tuple[RowError, ...] = ()
    against_alone: tuple[RowError, ...] = ()
    """Against the same queries, each in a step of its own."""
    batches: tuple[Step, ...] = ()
    """Under data parallelism, that of each such rank, if all of them got as far."""
    approximated: tuple[int, ...] = ()
    """The requests whose cached prefix vLLM has rebuilt from its last window alone, by design."""
    loaded: tuple[int, ...] = ()
    """The requests whose context a KV connector has loaded."""
    explanation: Explanation | None = None

    def exact(self, rows: tuple[RowError, ...]) -> tuple[RowError, ...]:
        """Those of `rows` that a truth without a prefix cache can judge."""
        return tuple(row for row in rows if row.request not in self.approximated)

    @property
    def padded(self) -> bool:
        return self.padded_tokens > self.step.tokens or self.padded_requests > len(
            self.step.queries
        )


class Choices(Struct, frozen=True):
    """What vLLM has chosen for an engine. It is known before the capture, which may fail."""

    kernels: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    """The attention backends of the model's layers, whichever backend is under test."""
    head_size: int = 0
    window: int = 0
    """The sliding window, if all attention layers have the same."""
    compiler: Compiler | None = None
    builders: tuple[str, ...] = ()
    """The qualified names of its metadata builders' classes."""
    multi_module_mtp: bool = False


class EngineFacts(Struct, frozen=True):
    """What a started engine says about itself."""

    graph_support: GraphSupport
    resolved_graphs: GraphConfig
    noise: float
    """The largest row error that rounding alone causes in the reference, or 0 without one."""
    compiled_in_capture: str = ""
    """The source line for which torch.compile ran while a graph was being captured."""
    rules: ReleaseRules = ReleaseRules()
    block_sizes: tuple[int, ...] = ()
    """Those of its cache groups, in tokens."""
    eager_noise: float = 0
    """The largest row error between two runs in the engine's types that round differently."""
    backends: dict[str, str] = {}
    """By layer, the backend that it runs. Only layers of the named backend's kind are listed."""
    solo_noise: float = 0
    """That of the solo truth, or 0 where the reference leaves it nothing to add."""
    no_reference: str = ""
    """Why Transformers does not judge this engine."""
    selection_noise: float = 0
    """That of a sparse model in a long context, where rounding swaps some selected keys."""
    selects_beyond: int = 0
    """Up to this length, it selects all keys."""
    unknown_layouts: tuple[str, ...] = ()
    """The layers whose slots could not be told apart."""
    drafter: DrafterShape = DrafterShape()
    drafter_noise: float = 0
    """That of the drafter's rows, or 0 where Transformers judges them."""
    batch_invariant: bool = False
    ranks: int = 1
    gpus: int = 0
    """Those that its ranks run on. Under emulation there are none."""
    has_pieces: bool = True
    """False if torch.compile was to cut the model into pieces, and the model has no support."""
    overrides: dict[str, str] = {}

    def in_step(self, step: StepEvidence) -> "EngineFacts":
        """With the noises that hold for this step."""
        selects = any(query.end > self.selects_beyond for query in step.step.queries)
        least = max(self.selection_noise * selects, self.drafter_noise * (step.id.role != "target"))
        if not least:
            return self
        noises = (
            max(noise, least) for noise in (self.eager_noise, self.solo_noise or self.eager_noise)
        )
        return replace(self, eager_noise=next(noises), solo_noise=next(noises))


FailureKind = Literal["capture-failed", "crash", "hang", "error", "refusal"]


class EngineFailure(Struct, frozen=True):
    """Why an engine stopped. After an `error` or a `refusal`, the backend is not to blame."""

    kind: FailureKind
    during: str
    cause: str
    log: str = ""
    at: StepId | None = None
    exception: str = ""
    """The one that came first, if the cause is any."""
    ranks: tuple[int, ...] = ()
    """Those that stopped, on an engine of several."""
    out_of_memory: bool = False


class Evidence(Struct):
    """All that is known about one case. Without `facts`, the engine did not start."""

    facts: EngineFacts | None = None
    steps: list[StepEvidence] = []
    failure: EngineFailure | None = None
    loaded: tuple[str, ...] = ()
    """The files of vLLM that its engine has loaded since the last case."""
    gpu_bytes: int = 0
    """The most that PyTorch has held on a rank since its engine's start."""
    choices: Choices = Choices()
    captures: tuple[str, ...] = ()
    """The functions that captured the graphs which its engine has replayed so far."""

    @property
    def last_step(self) -> StepEvidence | None:
        """Of several ranks', one that has requests, and if possible padding."""
        last = (step for step in self.steps if step.id.is_scenario_step and step.id.is_last)
        return max(last, key=lambda step: (bool(step.step.queries), step.padded), default=None)

    @property
    def padded(self) -> bool | None:
        return self.last_step.padded if self.last_step else None
