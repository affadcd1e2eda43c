"""Owns a results folder for every command, and removes only what cgcheck has written there."""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from cgcheck.core.errors import BadInput
from cgcheck.core.files import check_writable
from cgcheck.results import ownership
from cgcheck.results.ownership import LOCK, LOGS, POINTERS, Kind
from cgcheck.results.pointers import case_of
from cgcheck.results.run import Run, write_run
from cgcheck.results.stale import FILE_NAME, STALE, unwritable

OF_A_BASELINE = (ownership.RESULTS, ownership.STALE_MARK)
OF_A_RUN = (*OF_A_BASELINE, ownership.ADDRESSES, ownership.ENGINE_LOGS)
OF_A_WATCH = (*OF_A_BASELINE, ownership.STEPS, ownership.WORKER_RESULTS)


class ResultsFolder:
    """Comes from `claimed`."""

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        self.path, self._inputs, self._reserved = path, inputs, contextlib.ExitStack()

    def replace_run(self, run: Run) -> None:
        """Writes results.json, and removes the addresses and the logs of the last run."""
        write_run(self.path, run)
        self.remove(ownership.ADDRESSES, ownership.ENGINE_LOGS)
        with _plain_errors():
            (self.path / POINTERS).touch()
            (self.path / LOGS).mkdir(exist_ok=True)

    def remove(self, *kinds: Kind) -> None:
        """Leaves an input, and whatever cgcheck has not written or someone has edited."""
        with _plain_errors():
            for file in (file for kind in kinds for file in kind.ours(self.path)):
                if not _is_among(file, self._inputs):
                    file.unlink()
                    if file.parent.parent == self.path / ownership.WORKERS:
                        with contextlib.suppress(OSError):
                            file.parent.rmdir()

    def name_for(self, kind: Kind, stem: str) -> Path:
        """The first scenario file of that stem that is free, or will be after `remove`."""
        for file in _numbered(self.path, stem):
            if not os.path.lexists(file) or (
                kind.is_ours(file) and not _is_among(file, self._inputs)
            ):
                return file
        raise AssertionError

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

    def add_files_of(self, results: Path, run: Run) -> None:
        """Takes over the addresses and logs of the run's cases from beside its result file."""
        if results.name != FILE_NAME:
            return
        other, cases = results.parent, {case.id.encode() for case in run.cases}
        for pointers in ownership.ADDRESSES.ours(other):
            with pointers.open("rb") as source, (self.path / POINTERS).open("ab") as file:
                file.writelines(line for line in source if case_of(line) in cases)
        logs = {log_of(other, case.engine) for case in run.cases}
        for log in logs.intersection(ownership.ENGINE_LOGS.ours(other)):
            shutil.copyfile(log, self.path / LOGS / log.name)


@contextlib.contextmanager
def claimed(
    folder: Path, writes: Sequence[Kind] = OF_A_RUN, inputs: Sequence[Path] = ()
) -> Iterator[ResultsFolder]:
    """Keeps the folder for one command. A folder that gets no results is left as it was found."""
    check_writable(folder)
    check_nothing_is_lost(folder, writes, inputs)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise BadInput(f"another run is writing into {folder}; choose another folder") from None
    except OSError as error:
        raise unwritable(folder, error) from None
    try:
        yield ResultsFolder(folder, inputs)
    finally:
        with contextlib.suppress(OSError):
            if not ownership.RESULTS.files(folder):
                for name in (STALE, LOCK):
                    (folder / name).unlink(missing_ok=True)
                for path in made:
                    path.rmdir()
        lock.release()


def check_nothing_is_lost(
    folder: Path, writes: Sequence[Kind], inputs: Sequence[Path] = ()
) -> None:
    """Refuses the folder if files of these kinds would replace an input or someone else's file."""
    for kind in writes:
        inner = folder / kind.folder.removesuffix("/*")
        if os.path.lexists(inner) and not inner.is_dir():
            raise BadInput(f"{inner} is not a folder; move it, or choose another results folder")
        for file in kind.files(folder):
            if _is_among(file, inputs):
                raise BadInput(f"{file} is an input, and would be replaced; choose another folder")
            if not kind.is_ours(file):
                raise BadInput(
                    f"{file} would be replaced, and it is not as cgcheck has written it; move it, "
                    "or choose another results folder"
                )


def new_finding_file(folder: Path, stem: str) -> Path:
    """Makes an empty scenario file, under a name that is also free with `.md`.

    The findings of earlier explorations stay, also those of one that shares the folder right now.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for file in _numbered(folder, stem):
        with contextlib.suppress(FileExistsError):
            if not os.path.lexists(file.with_suffix(".md")):
                file.touch(exist_ok=False)
                return file
    raise AssertionError


def log_of(folder: Path, engine: str) -> Path:
    return folder / LOGS / f"{file_stem(engine)}.log"


def file_stem(name: str) -> str:
    """For the id of an engine or a case."""
    return re.sub(r"[^\w.-]", ".", name)


def _numbered(folder: Path, stem: str) -> Iterator[Path]:
    yield folder / f"{stem}.toml"
    yield from (folder / f"{stem}-{number}.toml" for number in itertools.count(2))


def _is_among(file: Path, others: Iterable[Path]) -> bool:
    return os.path.realpath(file) in map(os.path.realpath, others)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write {error.filename}: {error.strerror}") from None
