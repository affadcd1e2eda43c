"""Findings: one named fault or hazard, with its witness."""

from typing import Literal, get_args

from msgspec import Struct

from harness.core.spec import Mode
from harness.core.step import StepId

# Causes come before their effects, and findings are reported in this order.
Kind = Literal[
    "wrong-backend",
    "capture-failed",
    "wrong-mode",
    "moved-pointer",
    "changed-layout",
    "dangling-pointer",
    "stale-contents",
    "frozen-launch",
    "stray-write",
    "padding-leak",
    "non-finite",
    "crash",
    "hang",
    "output-mismatch",
    "reference-mismatch",
    "unrepeatable",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
ADDRESSES: tuple[Kind, ...] = ("moved-pointer", "changed-layout", "dangling-pointer")
Check = Literal[
    "backend",
    "mode",
    "addresses",
    "writes",
    "poison",
    "bits",
    "eager",
    "solo",
    "reference",
    "invariance",
]
CHECKS: tuple[Check, ...] = get_args(Check)


class Finding(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    kind: Kind
    message: str
    step: str = ""
    hazard: bool = False
    """Suspicious, but no real row changed. Fails a case only under `--strict`."""
    field: str = ""
    captured: str = ""
    replayed: str = ""
    log: str = ""
    doubtful: bool = False
    """The address may be a leftover in a kernel's arguments. A hazard, unless a step went wrong."""
    at: StepId | None = None
    """The step that `step` describes."""
    mode: Mode | None = None
    """That step's, which need not be the case's."""
    ranks: tuple[int, ...] = ()
    """On an engine of several, those that have it."""
    layer: str = ""
    """Of wrong rows, the first layer whose output is wrong, if that was found."""

    @property
    def only_explains(self) -> bool:
        """It fails a case only beside its effect, as healthy backends can show the like."""
        causes = "frozen-launch", "stale-contents"
        return self.kind in causes or (self.doubtful and not self.hazard)


def consequences(cause: Kind) -> tuple[Kind, ...]:
    """The kinds that may follow from one, in its step or a later one."""
    if cause in (*ADDRESSES, "stale-contents", "frozen-launch"):
        return KINDS[KINDS.index("stray-write") : KINDS.index("unrepeatable")]
    if cause in ("stray-write", "padding-leak", "output-mismatch"):
        wrong_rows: tuple[Kind, ...] = "non-finite", "output-mismatch", "reference-mismatch"
        return tuple(kind for kind in wrong_rows if KINDS.index(kind) > KINDS.index(cause))
    return ()
