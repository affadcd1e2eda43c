"""The patches by name, and what the gate must say about each."""

from typing import NamedTuple


class Expectation(NamedTuple):
    backend: str
    kind: str | None
    """None for a harmless change."""
    engine: str
    """The one engine that it is tried on where time is short."""
    hazard: bool
    """It changes no row here, so the finding is a hazard."""
    ranks: tuple[int, ...]
    """Those that the finding must name."""
    bug: str = ""
    """The known bug that it hides behind."""
    scenarios: tuple[str, ...] = ()
    """Some of those that the bug spoils. Each must fail."""


PATCHES = {}
EXPECTED = {}
RARE = {}


def patch(function):
    """One that serves a test, and that the gate's cases need not trigger."""
    PATCHES[function.__name__.replace("_", "-")] = function
    return function


def fault(backend, kind, engine="llama/FULL", hazard=False, ranks=()):
    def register(function):
        name = function.__name__.replace("_", "-")
        EXPECTED[name] = Expectation(backend, kind, engine, hazard, ranks)
        return patch(function)

    return register


def second_fault(bug, backend, kind, engine, *scenarios):
    """One in the very cases that a known bug spoils, which must not excuse it."""

    def register(function):
        name = function.__name__.replace("_", "-")
        EXPECTED[name] = Expectation(backend, kind, engine, False, (), bug, scenarios)
        return patch(function)

    return register


def rare(kind):
    """One of TRITON_ATTN or the runner that only the gate's lessons trigger, if anything does."""

    def register(function):
        RARE[function.__name__.replace("_", "-")] = kind
        return patch(function)

    return register


def harmless(backend):
    return fault(backend, None)
