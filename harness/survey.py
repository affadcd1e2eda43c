"""What vLLM says about this machine and its backends, before any engine starts."""

from msgspec import Struct

from harness.spec import Claim


class Offer(Struct, frozen=True):
    """A backend that vLLM accepts for a setup."""

    setup: str
    claim: Claim
    by_default: bool
    """vLLM itself picks among these on this device, or a plugin registered it."""


class Backend(Struct, frozen=True):
    name: str
    offers: tuple[Offer, ...] = ()
    reason: str = ""
    """Why the matrix leaves it out, unless it is named."""
    declared: Claim | None = None


class Survey(Struct, frozen=True):
    device: str
    versions: dict[str, str]
    backends: tuple[Backend, ...]
    refusals: dict[str, str] = {}
    """The setups that vLLM or Transformers cannot configure, with the cause."""
    too_new: dict[str, str] = {}
    """The setups of which this release of vLLM has nothing to check, with the reason."""
