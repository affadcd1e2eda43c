"""Writes to a path that the user has named, which may be a link, a pipe or a device."""

import argparse
import os
import sys
from pathlib import Path

from cgcheck.core.errors import BadInput
from cgcheck.core.files import write_atomically


def user_path(given: str) -> Path:
    """A type for argparse. A shell leaves the `~` of `--option=~/file` alone."""
    if not given.strip():
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(given))


def is_stream(path: Path) -> bool:
    """It is written in place, behind what it has. GitHub gathers a step's summary in one file."""
    summary = path == Path(os.environ.get("GITHUB_STEP_SUMMARY") or os.devnull)
    descriptor = Path(os.path.realpath(path.parent)).match("/proc/*/fd")
    special = os.path.exists(path) and not (path.is_file() or path.is_dir())
    return summary or descriptor or special or is_standard_output(path)


def is_standard_output(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False


def write_output(path: Path, text: str) -> None:
    if not is_stream(path):
        write_atomically(Path(os.path.realpath(path)), text.encode())
        return
    try:
        # Opened anew, it would have an offset of its own.
        where = os.dup(sys.stdout.fileno()) if is_standard_output(path) else path
        with open(where, "ab") as file:
            file.write(text.encode())
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
