"""A pytest plugin that books an engine's time to what the engine says that it is doing."""

import os
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from cgcheck.core.evidence import EngineFacts
from cgcheck.process import child, messages

FOLDER = "CGCHECK_STOPWATCH"
IMPORT, SURVEY, START, COMPILATION = "import", "survey", "engine start", "compilation"
REFERENCE, STEPS, CHECKS, EAGER = "reference", "steps", "reruns", "eager repeats"
WORKER, PROOFS = "judging and reporting", "proofs of known bugs"
_SECONDS_A_PULSE = 0.5
_BY_ACTIVITY = {
    "survey": SURVEY,
    "reference": REFERENCE,
    "solo": REFERENCE,
    "step": STEPS,
    "rerun": CHECKS,
    "eager repeat": EAGER,
}


class Lap(msgspec.Struct, array_like=True):
    activity: str
    start: float
    seconds: float
    engine: str = ""


def read_laps(folder: Path) -> Iterator[Lap]:
    for file in folder.glob("*.jsonl"):
        yield from msgspec.json.Decoder(Lap).decode_lines(file.read_bytes())


class _TimedConnection(Connection):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._file = Path(os.environ[FOLDER], f"{os.getpid()}.jsonl").open("ab", buffering=0)  # noqa: SIM115
        self._activity, self._since, self._compiling = IMPORT, time.time(), 0.0
        self._engine, self._patched = "", False

    def send(self, obj: Any) -> None:
        match obj:
            case (messages.Job(task=messages.EngineTask() as task) as job, _):
                self._engine, self._patched = task.spec.id, bool(job.overlay)
        super().send(obj)

    def recv(self) -> Any:
        match message := super().recv():
            case messages.Phase(activity):
                self._turn_to(_BY_ACTIVITY.get(activity, START))
            case messages.Pulse(compiling=True):
                self._compiling += _SECONDS_A_PULSE
            case EngineFacts() | messages.Done():
                self._turn_to(WORKER)
        return message

    def close(self) -> None:
        self._turn_to(WORKER)
        self._file.close()
        super().close()

    def _turn_to(self, activity: str) -> None:
        now = time.time()
        compiling = min(self._compiling, now - self._since)
        laps = [Lap(self._activity, self._since, now - self._since - compiling, self._engine)]
        laps += [Lap(COMPILATION, self._since, compiling, self._engine)] * bool(compiling)
        if self._patched:  # While it waits, the engine under test is at work.
            busy = [Lap(PROOFS, self._since, now - self._since, self._engine)]
            laps = [] if self._activity == WORKER else busy
        self._file.write(msgspec.json.Encoder().encode_lines(laps))
        self._activity, self._since, self._compiling = activity, now, 0.0


def pytest_addoption() -> None:
    """The earliest hook: the survey comes before pytest is configured."""
    vars(child)["Connection"] = _TimedConnection
