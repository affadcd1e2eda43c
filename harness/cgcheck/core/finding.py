"""Findings: one named fault or hazard, with its witness."""

from typing import Literal, get_args

from msgspec import Struct

from cgcheck.core.spec import Mode
from cgcheck.core.step import StepId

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
DEATHS: tuple[Kind, ...] = ("capture-failed", "crash", "hang")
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
    requests: tuple[int, ...] = ()
    """Those whose rows are wrong."""
    check: Check | None = None
    """Of wrong rows, the comparison that has shown them."""

    def is_a_fault(self, strict: bool = False) -> bool:
        """Whether it fails its case."""
        return (strict or not self.hazard) and not self.only_explains

    @property
    def only_explains(self) -> bool:
        """It fails a case only beside its effect, as healthy backends can show the like."""
        causes = "frozen-launch", "stale-contents"
        return self.kind in causes or (self.doubtful and not self.hazard)
