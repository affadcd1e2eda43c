"""Known failures: real bugs that the gate lets through, for as long as they last."""

import re
from pathlib import Path

from msgspec import Struct
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harness.core.errors import BadInput
from harness.core.files import read_toml
from harness.core.finding import Kind
from harness.core.spec import Mode
from harness.core.step import BatchKind

FORMAT = 1
MAX_ENTRIES = 1000


class Trigger(Struct, frozen=True, forbid_unknown_fields=True):
    """The kind of step that sets a bug off."""

    chunk: tuple[int, int] | None = None
    """A prompt chunk has at least and at most so many tokens."""
    drafts_end: bool = False
    """A decode has no drafts, and its request had one accepted in its last step."""

    @property
    def problem(self) -> str | None:
        if not (self.chunk or self.drafts_end):
            return "`trigger` needs `chunk` or `drafts_end = true`"
        if self.chunk and not 0 < self.chunk[0] <= self.chunk[1]:
            return "`trigger.chunk` must be [least, most], from 1 token up"
        return None


class KnownFailure(Struct, frozen=True, forbid_unknown_fields=True):
    backend: str
    finding: Kind | tuple[Kind, ...]
    reason: str
    link: str
    vllm: str
    mode: Mode | None = None
    batch: BatchKind | None = None
    padded: bool | None = None
    engine: str | None = None
    scenario: str | None = None
    decodes_within: int | None = None
    """Some step is a uniform decode, and none of its requests is longer than this."""
    trigger: Trigger | None = None
    """In an exploration, it takes the place of `scenario`."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.finding,) if isinstance(self.finding, str) else self.finding

    @property
    def text(self) -> str:
        return f"{self.reason.strip()} ({self.link.strip()})"

    def holds_for(self, vllm_version: str) -> bool:
        return SpecifierSet(self.vllm).contains(vllm_version, prereleases=True)


class _File(Struct, forbid_unknown_fields=True):
    format: int = FORMAT
    known: list[KnownFailure] = []


def read_known(path: Path) -> tuple[KnownFailure, ...]:
    entries = read_toml(path, _File, FORMAT).known
    if len(entries) > MAX_ENTRIES:
        raise BadInput(f"{path}: has {len(entries)} entries, and the limit is {MAX_ENTRIES}")
    for number, entry in enumerate(entries, 1):
        if problem := _problem(entry):
            raise BadInput(f"{path}: known failure {number}: {problem}")
    return tuple(entries)


def _problem(entry: KnownFailure) -> str | None:
    if not entry.reason.strip():
        return "`reason` is empty"
    if not entry.kinds:
        return "`finding` is empty"
    if entry.decodes_within is not None and entry.decodes_within < 2:
        return "`decodes_within` must be at least 2, the length of the shortest decode"
    if entry.trigger and entry.trigger.problem:
        return entry.trigger.problem
    if not re.fullmatch(r"https?://\S+", entry.link.strip(), re.IGNORECASE):
        return f"`link` is {entry.link!r}, and must be the http(s) address of a report"
    try:
        if SpecifierSet(entry.vllm):
            return None
    except InvalidSpecifier:
        pass
    return f"`vllm` is {entry.vllm!r}, and must be a range of versions such as '>=0.35,<0.36'"
