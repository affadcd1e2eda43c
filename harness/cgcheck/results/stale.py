"""Tells the results of the latest run from those that an earlier one has left in its folder."""

import contextlib
from pathlib import Path

from cgcheck.core.errors import BrokenRun
from cgcheck.core.files import read_text

FILE_NAME = "results.json"
STALE, SET_ASIDE = "stale.txt", f"stale-{FILE_NAME}"
"""While the first exists, results.json is older than the latest run. It holds the cause."""
_NOT_YET = "it was stopped before its first case, or has not reached it yet"


def mark_stale(folder: Path, cause: str = _NOT_YET) -> None:
    """Leaves the last run's files as they are."""
    try:
        (folder / STALE).write_text(cause, encoding="utf-8", errors="replace")
    except OSError as error:
        raise unwritable(folder, error) from None


def why_stale(folder: Path) -> str:
    if not (folder / STALE).is_file():
        return ""
    cause = read_text(folder / STALE).strip() or "it could not write here; is the disk full?"
    return (
        f"these are the results of an earlier run, as the latest did not start: {cause.rstrip('.')}"
        f". To use them all the same, delete {folder / STALE}"
    )


def unwritable(folder: Path, error: OSError) -> BrokenRun:
    """Where not even an empty file can be made, a file can still be renamed."""
    if not (folder / STALE).exists():
        with contextlib.suppress(OSError):
            (folder / FILE_NAME).replace(folder / SET_ASIDE)
    return BrokenRun(f"cannot write into {folder}: {error.strerror}")
