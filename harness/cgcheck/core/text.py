"""Keeps names and messages from acting on a terminal or a shell."""

import contextlib
import re
import shlex
import sys
import time
from collections.abc import Iterable


def printable(text: str) -> str:
    """One line, with control characters and invisible ones spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def command(arguments: Iterable[str]) -> str:
    return shlex.join(["cgcheck", "run", *map(printable, arguments)])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abridged(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def without_numbers(text: str) -> str:
    """What two messages of one failure have in common."""
    return re.sub(r"0x[0-9a-f]+|\d[\d,]*", "N", text)


def say_since(start: float, text: str) -> None:
    """A line of progress, with the time since `start`."""
    minutes, seconds = divmod(int(time.monotonic() - start), 60)
    # Progress is not worth a finding, should nobody be reading it any more.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"[{minutes}:{seconds:02}] {printable(text)}\n")
        sys.stderr.flush()
