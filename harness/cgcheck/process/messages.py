"""What the host and a child say to each other."""

import signal
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from cgcheck.core.deployment import DeploymentTask
from cgcheck.core.evidence import Explanation, FailureKind, Inspection, RowError
from cgcheck.core.spec import EngineSpec, ForcedMode, Mode
from cgcheck.core.step import StepId
from cgcheck.core.survey import SurveyTask
from cgcheck.core.user_model import ListArchitectures, UserModel
from cgcheck.process.overlay import Overlay
from cgcheck.scenarios.scenario import Scenario

STACK_SIGNAL = signal.SIGRTMIN
"""Has a child write its stack to its log. LLVM, inside several compilers, takes SIGUSR1 over."""
SCENARIO_MARK = "cgcheck: "
"""Begins the part of a child's log that belongs to one scenario."""
PHASE_MARK = "cgcheck> "
"""Begins the line of a log that says what the child does from there on."""
Activity = Literal[
    "import",
    "survey",
    "load",
    "start",
    "capture",
    "reference",
    "step",
    "rerun",
    "eager repeat",
    "solo",
]
Truth = Literal["eager", "solo", "alone", "reference"]


class Scrutiny(Struct, frozen=True):
    """How closely the user follows an engine."""

    progress: bool = False
    """It says what it does whenever it has been silent for a while."""
    debug: bool = False
    """It has the user's terminal in place of a log, and all the time that it needs."""
    dump: bool = False
    """Its graphs keep each layer's output."""


class EngineTask(Struct):
    spec: EngineSpec
    shares_references: bool
    """Other engines of the run have the same model, and will want the same rows."""
    scrutiny: Scrutiny = Scrutiny()


Task = SurveyTask | UserModel | ListArchitectures | DeploymentTask | EngineSpec | EngineTask


class Rank(Struct, frozen=True):
    number: int = 0
    count: int = 1
    store: Path | None = None
    """The file through which the ranks of an engine find each other."""


class Job(Struct):
    """The first message to a new child."""

    task: Task
    log: Path
    """In the launcher's folder."""
    gpu: str | None
    """Those of all ranks, as CUDA_VISIBLE_DEVICES takes them. None under emulation."""
    rank: Rank = Rank()
    mps: Path | None = None
    """The folder of the MPS server whose client it is."""
    overlay: Overlay = {}


class Started(Struct):
    pid: int


class Phase(Struct):
    """What the child does now."""

    activity: Activity
    during: str
    at: StepId | None = None

    @property
    def blame(self) -> FailureKind:
        """What it would mean if the child stopped here. At first, no backend's code runs."""
        if self.activity in ("import", "survey", "load", "reference"):
            return "error"
        return "capture-failed" if self.activity == "capture" else "crash"


class Pulse(Struct):
    """Slow work is going on, so silence is not a hang."""

    compiling: bool


class Waiting(Struct):
    """The rank has entered a collective, or left it. That is no progress."""

    for_peers: bool


class Gather(Struct):
    """Once each rank has sent one on this topic, all get the list of the values."""

    topic: str
    value: Any


class Compared(Struct):
    step: StepId
    truth: Truth
    errors: tuple[RowError, ...]


class Repeated(Struct):
    """The step has been launched again, with orders to replay no graph."""

    step: StepId
    replayed: tuple[Mode, ...]


class Inspected(Struct):
    step: StepId
    inspection: Inspection


class Play(Struct):
    """Asks an engine to run a scenario."""

    scenario: Scenario
    forced: ForcedMode | None


class Explain(Struct):
    """Asks an engine to run a scenario again, and to look into the step that went wrong."""

    scenario: Scenario
    step: StepId
    tolerance: float
    stale_contents: bool
    """Whether to look for those. A wrong address is explanation enough."""
    dump: Path | None = None


class Explained(Struct):
    step: StepId
    explanation: Explanation


class Done(Struct):
    """The scenario is over."""

    loaded: tuple[str, ...] = ()
    """The files of vLLM that the child has loaded, and not named before."""
    gpu_bytes: int = 0
    captures: tuple[str, ...] = ()


class Raised(Struct):
    cause: str
    kind: FailureKind | None = None
    """Overrules the phase's blame."""
    exception: str = ""
    out_of_memory: bool = False
    left_no_work: bool = False
    """The GPU has finished all that it had from this child, and without a fault."""


class Exited(Struct):
    code: int | None
    """As `subprocess` has it: negative for a signal. None if only the connection has closed."""
