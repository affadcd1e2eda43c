"""Known failures: real bugs that the gate lets through, for as long as they last."""

import itertools
import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harness.core.errors import BadInput
from harness.core.files import read_toml
from harness.core.finding import Kind
from harness.core.spec import Kernel, Mode
from harness.core.step import BatchKind
from harness.core.survey import Survey

FORMAT = 1
MAX_ENTRIES = 1000
Range = tuple[int, int]
"""The least and the most."""


class StepFilter(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The kind of step that sets a bug off."""

    requests: Range | None = None
    """An idle step has none, and is meant only by a range from 0."""
    query: Range | None = None
    """The new tokens of every request."""
    length: Range | None = None
    """The length of every request, with its new tokens."""
    chunk: Range | None = None
    """The tokens of some prompt chunk."""
    one_token: Range | None = None
    """The length of some request that has one new token."""
    padded_prompt: Range | None = None
    """The length of some prompt that vLLM pads with placeholder drafts."""
    room: Range | None = None
    """The tokens that some request has left before `max_model_len`."""
    uniform: bool = False
    drafts_end: bool = False
    """A decode has no drafts, and its request had one accepted in its last step."""
    uneven_decodes: bool = False
    """Its decodes differ in their numbers of drafts."""
    chunk_behind_prompt: bool = False
    """A chunk or drafts follow a context, and none of them ends beyond the longest new prompt."""

    def problem(self, key: str) -> str | None:
        if self == StepFilter():
            return f"`{key}` needs one of {', '.join(self.__struct_fields__)}"
        for name, value in asdict(self).items():
            least = int(name not in ("requests", "room"))
            if isinstance(value, tuple) and not least <= value[0] <= value[1]:
                return f"`{key}.{name}` must be [least, most], from {least} up"
        return None


class KnownFailure(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    backend: str
    finding: Kind | tuple[Kind, ...]
    reason: str
    link: str = ""
    """Empty until there is a report."""
    vllm: str = ""
    capability: str = ""
    """A range of compute capabilities, spelt as one of versions."""
    kernel: Kernel | None = None
    mode: Mode | None = None
    batch: BatchKind | None = None
    padded: bool | None = None
    engine: str | None = None
    scenario: str | None = None
    decodes_within: int | None = None
    """Some step is a uniform decode, and none of its requests is longer than this."""
    trigger: StepFilter | None = None
    """A `step` that counts only in an exploration."""
    step: StepFilter | None = None
    faint: StepFilter | None = None
    """Further steps that have the bug, but whose error may stay within the tolerance."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.finding,) if isinstance(self.finding, str) else self.finding

    @property
    def text(self) -> str:
        return self.reason.strip() + f" ({self.link.strip()})" * bool(self.link.strip())

    def holds_for(self, vllm_version: str) -> bool:
        return SpecifierSet(self.vllm).contains(vllm_version, prereleases=True)

    def is_about(self, survey: Survey) -> bool:
        """Whether this machine has its GPU, and its kernel in some setup."""
        capability = survey.environment.capability or "0"
        kernels = (None, *itertools.chain(*survey.kernels.values()))
        return SpecifierSet(self.capability).contains(capability) and self.kernel in kernels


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
    if entry.faint and not entry.step:
        return (
            "`faint` needs a `step` that always fails, or no run could tell that the bug is fixed"
        )
    for key in ("trigger", "step", "faint"):
        steps: StepFilter | None = getattr(entry, key)
        if problem := steps and steps.problem(key):
            return problem
    if not re.fullmatch(r"(https?://\S+)?", entry.link.strip(), re.IGNORECASE):
        return f"`link` is {entry.link!r}, and must be the http(s) address of a report"
    if entry.capability and not _is_range(entry.capability):
        return f"`capability` is {entry.capability!r}, and must be a range such as '>=9,<10'"
    if not _is_range(entry.vllm):
        return f"`vllm` is {entry.vllm!r}, and must be a range of versions such as '>=0.35,<0.36'"
    return None


def _is_range(text: str) -> bool:
    try:
        return bool(SpecifierSet(text))
    except InvalidSpecifier:
        return False
