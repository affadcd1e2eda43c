"""Exit statuses, and errors that are shown to the user as a message, without a traceback."""

import difflib
import enum
from collections.abc import Iterable
from typing import TypeVar

from cgcheck.core.secrets import masked

Choice = TypeVar("Choice", bound=str)


class Status(enum.IntEnum):
    """`cgcheck run` has pytest's own statuses for bad input and for an interruption."""

    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    BROKEN = 3
    INTERRUPTED = 130


class _Shown(Exception):
    """Its message may quote the user's input or vLLM's words, so secrets are masked in it."""

    def __init__(self, message: str) -> None:
        super().__init__(masked(message))


class BadInput(_Shown):
    """An option or a file cannot be used. The message names the cause."""


class Misfit(ValueError):
    """A setup cannot have a feature."""


class BrokenRun(_Shown):
    """The machine or the installed vLLM keeps the run from starting."""


def unknown(what: str, given: str, choices: Iterable[str]) -> BadInput:
    """The error for a name that is not among its choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(given.lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[close[0]]}?" if close else ""
    return BadInput(f"unknown {what} {given!r}.{hint} Choices: {', '.join(by_lower.values())}")


def choose(what: str, given: str, choices: Iterable[Choice]) -> Choice:
    """The choice that `given` names, whatever its letter case and surrounding spaces."""
    choices = list(choices)
    for choice in choices:
        if choice.lower() == given.strip().lower():
            return choice
    raise unknown(what, given, choices)
