"""Known bugs as plain data: what sets each off, and what it looks like."""

from typing import Any, Literal

from msgspec import Struct

from cgcheck.core.spec import Kernel, Mode
from cgcheck.core.step import BatchKind, Role


class _Table(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A key that is left out asks for nothing."""


class Bounds(_Table, frozen=True):
    min: int | None = None
    max: int | None = None


Numbers = int | Bounds | tuple[Bounds, ...] | None
Names = str | tuple[str, ...] | None
"""In each name, `*` stands for any text."""


class EngineFilter(_Table, frozen=True):
    graphs: Names = None
    compiler: Names = None
    dtype: Names = None
    cache: Names = None
    model_type: Names = None
    architecture: Names = None
    drafter: Names = None
    block_size: Numbers = None
    head_size: Numbers = None
    power_of_two_heads: bool | None = None
    window: bool | None = None
    """All attention layers have the same sliding window."""
    soft_cap: bool | None = None
    images: bool | None = None
    tower: bool | None = None
    """A vision tower runs."""
    fast_prefill: bool | None = None
    lora: bool | None = None
    drafts: bool | None = None
    multi_module_mtp: bool | None = None
    async_scheduling: bool | None = None
    dp: bool | None = None
    dcp: bool | None = None
    pcp: bool | None = None


class RequestFilter(_Table, frozen=True):
    """What a request does in one step."""

    number: Numbers = None
    decode: bool | None = None
    tokens: Numbers = None
    context: Numbers = None
    length: Numbers = None
    drafts: Numbers = None
    missing_drafts: Numbers = None
    """How many fewer drafts it has than the decode with the most."""
    placeholders: bool | None = None
    accepted: Numbers = None
    rejected: Numbers = None
    """Both count the drafts of the request's previous step."""
    room: Numbers = None
    """The tokens that are left before `max_model_len`, once rejected drafts are gone."""
    window_room: Numbers = None
    """The sliding window less the request's length."""
    images: Numbers = None
    """How many begin among its new tokens."""
    longer: Numbers = None
    """How many requests with several new tokens are longer."""


class StepFilter(_Table, frozen=True):
    role: Role = "target"
    mode: Mode | None = None
    requests: Numbers = None
    """An idle step has none, and is meant only if this says so."""
    padded: bool | None = None
    uniform: bool | None = None
    all: RequestFilter | None = None
    any: tuple[RequestFilter, ...] = ()
    """For each of these, the step has a request."""


class Trigger(_Table, frozen=True):
    """One way to set a bug off, and the findings that it then gives."""

    findings: tuple[str, ...]
    """Each is `KIND` or `KIND: DETAIL`. A detail is the field, or else the message."""
    backend: str | tuple[str, ...] = ()
    capability: str = ""
    """A range of compute capabilities, spelt as one of versions."""
    kernel: Kernel | None = None
    needs: EngineFilter | None = None
    engine: str | None = None
    scenario: str | None = None
    mode: Mode | None = None
    batch: BatchKind | None = None
    padded: bool | None = None
    step: StepFilter | None = None
    request: RequestFilter | None = None
    """The requests whose rows go wrong. A step sets the bug off only if it has one."""
    must_fail: bool | tuple[str, ...] = True
    """Whether a case that sets the bug off must show it. A list names parts of those cases' ids."""

    @property
    def backends(self) -> tuple[str, ...]:
        names = (self.backend,) if isinstance(self.backend, str) else self.backend
        return tuple(name.strip().upper() for name in names)


class KnownBug(Struct, frozen=True, omit_defaults=True):
    """A record in bugs/, or an entry of a user's file."""

    name: str
    reason: str
    triggers: tuple[Trigger, ...]
    link: str = ""
    patch: str = ""
    """The text of a unified diff of vLLM that repairs it."""
    vllm: str = ""
    """The versions that a user's entry is for. A record has the keys below in its place."""
    title: str = ""
    first: str = ""
    confirmed: str = ""
    fixed: str = ""
    seen_on: tuple[str, ...] = ()
    """The compute capabilities, or `emulated`, on which its cases were seen to fail."""
    workaround: dict[str, Any] = {}
    """Engine arguments to try before the usual ones. A false `speculative_config` drops it."""

    @property
    def built_in(self) -> bool:
        return bool(self.confirmed)


Outcome = Literal[
    "proved",
    "signature",
    "partly",
    "set off",
    "other version",
    "seems fixed",
    "unexpected pass",
]
EXCUSED: tuple[Outcome, ...] = ("proved", "signature")


class BugMet(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a case has made of a known bug that it sets off."""

    name: str
    outcome: Outcome
    reason: str
    link: str = ""

    @property
    def text(self) -> str:
        return f"{self.name}: {self.reason}" + (f" ({self.link})" if self.link else "")
