"""What pytest's process and an engine's process say to each other."""

from typing import Literal

from msgspec import Struct

from harness.evidence import Inspection, RowError
from harness.own_model import OwnModel
from harness.spec import EngineSpec, Setup

SCENARIO_MARK = "cgcheck: "
"""Begins the part of an engine's log that belongs to one scenario."""
Blame = Literal["capture-failed", "crash", "error"]


class SurveyTask(Struct):
    setups: tuple[Setup, ...]
    named: tuple[str, ...]
    """Backends to try even if vLLM would not pick them itself."""
    ask_all: bool


class Job(Struct):
    """The first message to a new process."""

    task: SurveyTask | OwnModel | EngineSpec
    log: str
    gpu: str | None
    shares_references: bool = False
    """Other engines of the run have the same model, and will want the same rows."""


class Started(Struct):
    pid: int


class Phase(Struct):
    """What the process does now, and what it would mean if it stopped here."""

    during: str
    blame: Blame


class Pulse(Struct):
    """Slow work is going on, so silence is not a hang."""

    compiling: bool


class Compared(Struct):
    label: str
    truth: Literal["eager", "reference"]
    errors: tuple[RowError, ...]


class Inspected(Struct):
    label: str
    inspection: Inspection


class Done(Struct):
    """The scenario is over."""


class Raised(Struct):
    cause: str
    kind: Literal["error", "refusal"] | None = None
    """Overrules the phase's blame."""


class Exited(Struct):
    code: int
    """As `subprocess` has it: negative for a signal."""
