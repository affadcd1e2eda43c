"""Keeps names and messages from acting on a terminal or a shell."""

import shlex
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
