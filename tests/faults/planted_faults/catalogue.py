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


def rare(kind):
    """One of TRITON_ATTN or the runner that only the gate's lessons trigger, if anything does."""

    def register(function):
        RARE[function.__name__.replace("_", "-")] = kind
        return patch(function)

    return register


def harmless(backend):
    return fault(backend, None)
