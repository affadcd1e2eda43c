"""Keeps a results folder for one run, and tells that run's results from those of the last."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from harness.core.errors import BadInput, BrokenRun
from harness.core.files import check_writable, read_text

FILE_NAME = "results.json"
STALE = "stale.txt"
"""While it exists, results.json is older than the latest run. It holds the cause."""
_LOCK = ".lock"
_NOT_YET = "it was stopped before its first case, or has not reached it yet"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A folder that gets no results is left as it was found."""
    check_writable(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise BadInput(f"another run is writing into {folder}; choose another folder") from None
    except OSError as error:
        raise _unwritable(folder, error) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if made and not (folder / FILE_NAME).exists():
                for name in (STALE, _LOCK):
                    (folder / name).unlink(missing_ok=True)
                for path in made:
                    path.rmdir()
        lock.release()


def mark_stale(folder: Path, cause: str = _NOT_YET) -> None:
    """Leaves the last run's files as they are."""
    try:
        (folder / STALE).write_text(cause, encoding="utf-8", errors="replace")
    except OSError as error:
        raise _unwritable(folder, error) from None


def why_stale(folder: Path) -> str:
    if not (folder / STALE).is_file():
        return ""
    cause = read_text(folder / STALE).strip() or "it could not write here; is the disk full?"
    return (
        f"these are the results of an earlier run, as the latest did not start: {cause.rstrip('.')}"
        f". To use them all the same, delete {folder / STALE}"
    )


def _unwritable(folder: Path, error: OSError) -> BrokenRun:
    """Where not even an empty file can be made, a file can still be renamed."""
    if not (folder / STALE).exists():
        with contextlib.suppress(OSError):
            (folder / FILE_NAME).replace(folder / f"stale-{FILE_NAME}")
    return BrokenRun(f"cannot write into {folder}: {error.strerror}")
