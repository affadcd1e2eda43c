"""A run's folder: results.json, pointers.jsonl and the engines' logs."""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

import msgspec

from harness.core.errors import BadInput
from harness.core.evidence import Evidence, View
from harness.results.run import Run, write_run

POINTERS = "pointers.jsonl"
LOGS = "engine-logs"


class ResultsFolder:
    def __init__(self, path: Path, run: Run) -> None:
        """Replaces an earlier run's files, and leaves all others alone."""
        self.path, self._reserved = path, contextlib.ExitStack()
        write_run(path, run)
        try:
            (path / POINTERS).write_bytes(b"")
            (path / LOGS).mkdir(exist_ok=True)
            for log in (path / LOGS).glob("*.log"):
                log.unlink()
        except OSError as error:
            raise BadInput(f"cannot write {error.filename}: {error.strerror}") from None

    def reserve(self, size: int) -> None:
        """Holds room for the last results.json, in a file that has no name and ends with us."""
        with contextlib.suppress(OSError):
            room = self._reserved.enter_context(tempfile.TemporaryFile(dir=self.path))  # noqa: SIM115
            os.posix_fallocate(room.fileno(), 0, size)

    def release(self) -> None:
        self._reserved.close()

    def add_pointers(self, lines: bytes) -> None:
        with (self.path / POINTERS).open("ab") as file:
            file.write(lines)

    def add_log(self, engine: str, text: str) -> None:
        with log_of(self.path, engine).open("a", encoding="utf-8") as file:
            file.write(text)

    def add_files_of(self, other: Path) -> None:
        """Takes over the addresses and logs of another run's folder, if it has them."""
        if (other / POINTERS).is_file():
            with (other / POINTERS).open("rb") as source, (self.path / POINTERS).open("ab") as file:
                shutil.copyfileobj(source, file)
        for log in (other / LOGS).glob("*.log"):
            shutil.copyfile(log, self.path / LOGS / log.name)


def log_of(folder: Path, engine: str) -> Path:
    return folder / LOGS / f"{file_stem(engine)}.log"


def file_stem(name: str) -> str:
    """For the id of an engine or a case."""
    return re.sub(r"[^\w.-]", ".", name)


def pointer_lines(case: str, evidence: Evidence) -> bytes:
    """A line for each tensor of each step, whether or not it moved."""
    return msgspec.json.Encoder().encode_lines(
        {"case": case, "step": step.id.label, "layer": field.layer, "field": field.name}
        | {"captured": _address(field.captured), "replayed": _address(field.live)}
        | {"shape": view.shape, "stride": view.stride, "dtype": view.dtype}
        | {"read": bool(field.read_by)}
        | ({} if step.id.rank is None else {"rank": step.id.rank})
        for step in evidence.steps
        for field in step.fields
        if (view := field.live or field.captured)
    )


def _address(view: View | None) -> str | None:
    return f"{view.address:#x}" if view else None
