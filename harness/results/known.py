"""Known failures: real bugs that the gate lets through, for as long as they last."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harness.checks.witness import describe
from harness.documents import read_toml
from harness.errors import BadInput
from harness.evidence import StepEvidence
from harness.finding import Finding, Kind
from harness.matrix import PlannedCase
from harness.results.trigger import Trigger
from harness.scenario import BatchKind, slug_of
from harness.selection import names_engine
from harness.spec import Mode

FORMAT = 1
MAX_ENTRIES = 1000


class Known(Struct, frozen=True, forbid_unknown_fields=True):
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

    def matches(self, case: PlannedCase, padded: bool | None = None) -> bool:
        """Whether a step is padded is known only once it has run."""
        backends = case.engine.backend, *case.engine.setup.also_runs
        return (
            self.backend.strip().lower() in map(str.lower, backends)
            and self.mode in (None, case.engine.mode)
            and self.batch in (None, case.scenario.steps[-1].kind)
            and (padded is None or self.padded in (None, padded))
            and (self.engine is None or names_engine(self.engine, case.engine.id))
            and (self.scenario is None or slug_of(self.scenario) == case.scenario.slug)
            and (self.decodes_within is None or _shortest_decode(case) <= self.decodes_within)
        )

    def explains(
        self,
        finding: Finding,
        case: PlannedCase,
        padded: bool | None,
        launched: Sequence[StepEvidence],
    ) -> bool:
        """For a scenario that was generated, and so has no name that an entry could know."""
        if finding.kind not in self.kinds:
            return False
        if not self.trigger:
            return self.matches(case, padded)
        spoilt = map(describe, self.trigger.spoilt(launched))
        return replace(self, scenario=None).matches(case, padded) and finding.step in spoilt


def _shortest_decode(case: PlannedCase) -> float:
    uniform = (step for step in case.scenario.steps if step.uniform)
    return min((max(query.end for query in step.queries) for step in uniform), default=math.inf)


class _File(Struct, forbid_unknown_fields=True):
    format: int = FORMAT
    known: list[Known] = []


def read_known(path: Path) -> tuple[Known, ...]:
    entries = read_toml(path, _File, FORMAT).known
    if len(entries) > MAX_ENTRIES:
        raise BadInput(f"{path}: has {len(entries)} entries, and the limit is {MAX_ENTRIES}")
    for number, entry in enumerate(entries, 1):
        if problem := _problem(entry):
            raise BadInput(f"{path}: known failure {number}: {problem}")
    return tuple(entries)


def _problem(entry: Known) -> str | None:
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


def unused(
    entries: Iterable[Known], cases: Sequence[PlannedCase], version: str, absent: Iterable[str]
) -> tuple[str, ...]:
    """Entries that match none of `cases`. Nothing can be said about `absent` backends."""
    elsewhere = {name.lower() for name in absent}
    flags = []
    for number, entry in enumerate(entries, 1):
        name = f"entry {number} ({entry.backend.strip()}, {entry.link.strip()})"
        if not entry.holds_for(version):
            flags.append(f"{name} is for vLLM {entry.vllm.strip()}, and this is {version}")
        elif entry.backend.strip().lower() not in elsewhere and not any(
            entry.matches(case) for case in cases if not case.unsupported
        ):
            flags.append(f"{name} matches no case")
    return tuple(flags)
