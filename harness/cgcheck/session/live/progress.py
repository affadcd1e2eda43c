"""What the workers of `diagnose --real` tell their client, through a folder that only it has."""

import faulthandler
import os
import pickle
import struct
from collections import Counter
from pathlib import Path
from typing import NamedTuple, cast

from cgcheck.core.files import write_atomically
from cgcheck.core.finding import Finding, Kind
from cgcheck.core.live import Graph, LiveFacts

_REPORT, _PULSE, _FATAL = "report", "pulse", ".fatal"
_FRAMES = 8
_NUMBERS = struct.Struct("3q")


class Report(NamedTuple):
    facts: LiveFacts
    replayed: set[tuple[Graph, bool]]
    """Each with whether the batch was padded."""
    compared: Counter[str]
    skipped: Counter[str]
    steps: int


class Pulse(NamedTuple):
    """A worker's latest step."""

    number: int = 0
    requests: int = 0
    prompts: int = 0


class Progress:
    """A worker's end."""

    def __init__(self, own: Path) -> None:
        own.mkdir(parents=True, exist_ok=True)
        self._own, self._pulse = own, os.open(own / _PULSE, os.O_WRONLY | os.O_CREAT)

    def beat(self, pulse: Pulse) -> None:
        os.pwrite(self._pulse, _NUMBERS.pack(*pulse), 0)

    def save(self, report: Report) -> None:
        write_atomically(self._own / _REPORT, pickle.dumps(report))

    def note_a_fatal_signal_as(self, kind: Kind) -> None:
        """Python then writes the signal and the stack to a file of that name."""
        faulthandler.disable()  # Another library may have taken the signals over since.
        file = os.open(self._own / f"{kind}{_FATAL}", os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(file, all_threads=False)


def read_death(folder: Path, step: str) -> Finding | None:
    """That of a worker that a fatal signal has ended."""
    for file in sorted(folder.glob(f"*/*/*{_FATAL}")):
        if lines := list(filter(None, file.read_text(errors="replace").splitlines())):
            stack = "\n".join(lines[1 : 2 + _FRAMES])
            return Finding(
                cast(Kind, file.stem), f"a worker has died. {lines[0]}.", step, log=stack
            )
    return None


def read_reports(folder: Path) -> dict[Path, Report]:
    """By each worker's folder, with the first rank first."""
    found = {file.parent: pickle.loads(file.read_bytes()) for file in folder.glob(f"*/*/{_REPORT}")}
    return dict(sorted(found.items(), key=lambda each: each[1].facts.rank or 0))


def read_pulse(worker: Path) -> Pulse:
    numbers = (worker / _PULSE).read_bytes()
    return Pulse(*_NUMBERS.unpack(numbers)) if numbers else Pulse()
