"""What every form of the report says, and the exit status that goes with it."""

from collections import defaultdict
from typing import get_args

from msgspec import Struct

from cgcheck.core.errors import Status
from cgcheck.core.text import counted
from cgcheck.report.diff import Change, Topic, changes
from cgcheck.report.failure import describe_failure
from cgcheck.report.summary import report_tables
from cgcheck.report.table import Table
from cgcheck.results.run import Run
from cgcheck.results.unchecked import why_unchecked

_EXPLAINED: tuple[Topic, ...] = ("Regressions", "New hazards", "Failures", "Hazards")
_UNCHANGED: tuple[Topic, ...] = ("Failures", "Hazards")
"""They are as they were before, or have no baseline."""


class Group(Struct, frozen=True):
    """Changes with one cause. The first is the one that is quickest to repeat."""

    changes: list[Change]

    @property
    def title(self) -> str:
        first, others = self.changes[0], len(self.changes) - 1
        if not first.case:
            return first.text
        more = f", and {counted(others, 'more case')} like it" if others else ""
        return f"{first.case.id}: {first.text}{more}"

    @property
    def details(self) -> str:
        first = self.changes[0]
        return describe_failure(first.case) if first.case and first.topic in _EXPLAINED else ""


class Section(Struct, frozen=True):
    topic: Topic
    groups: list[Group]

    @property
    def size(self) -> int:
        return sum(len(group.changes) for group in self.groups)


class Report(Struct, frozen=True):
    run: Run
    status: Status
    outcome: str
    warnings: list[str]
    sections: list[Section]
    tables: dict[str, Table]


def make_report(old: Run | None, new: Run) -> Report:
    by_topic: defaultdict[Topic, list[Change]] = defaultdict(list)
    for change in changes(old, new):
        by_topic[change.topic].append(change)
    sections = [Section(t, _grouped(by_topic[t])) for t in get_args(Topic) if by_topic[t]]
    counts = new.count()
    if new.incomplete:
        status, outcome = Status.BROKEN, f"The run is incomplete: {new.incomplete}"
    elif regressions := len(by_topic["Regressions"]):
        status, outcome = Status.FAILED, counted(regressions, "regression")
    elif old is None and counts["fail"]:
        status, outcome = Status.FAILED, counted(counts["fail"], "failure")
    elif old and old.incomplete:
        status, outcome = Status.BROKEN, f"The old run is incomplete: {old.incomplete}"
    elif counts["error"]:
        status, outcome = Status.BROKEN, f"{counted(counts['error'], 'case')} could not run"
    elif not new.cases and new.selection.changed and new.selection.changed.skipped:
        status, outcome = Status.PASSED, "The changes affect no engine"
    elif not new.cases:
        status, outcome = Status.BROKEN, "The run has no cases"
    elif unchecked := why_unchecked(new):
        status, outcome = Status.BROKEN, f"Nothing failed, but {unchecked}"
    elif old and new.selection.is_part and _shard(new) != _shard(old):
        part = _shard(new)
        status, outcome = Status.BROKEN, f"The run is only {part}; join them with `cgcheck merge`"
    elif old is None:
        status, outcome = Status.PASSED, "No failures"
    elif any(section.topic not in _UNCHANGED for section in sections):
        status, outcome = Status.PASSED, "No regressions"
    else:
        status, outcome = Status.PASSED, "No change"
    return Report(new, status, outcome, _warnings(old, new), sections, report_tables(new, old))


def _shard(run: Run) -> str:
    shard = run.selection.shard
    return f"shard {shard.id} of {shard.count}" if shard else ""


def _warnings(old: Run | None, new: Run) -> list[str]:
    if old is None:
        return ["There is no baseline, so the run is shown by itself."]
    warnings = []
    was, now = old.environment.device.strip(), new.environment.device.strip()
    if was.lower() != now.lower():
        warnings.append(f"The devices differ, and so may the kernels: {was} before, {now} now.")
    if not old.environment.has_the_kernels_of(new.environment):
        warnings.append(
            "So a case that this GPU lacks is no regression. `cgcheck baseline` gives it its own."
        )
    if (changed := new.selection.changed) and changed.skipped:
        left_out = counted(len(changed.skipped), "engine")
        warnings.append(f"Only a part of the baseline is compared: --changed left {left_out} out.")
    if old.strict != new.strict:
        warnings.append("Only one of the two runs had --strict.")
    return warnings


def _grouped(changes: list[Change]) -> list[Group]:
    """Groups with findings lead, the largest first."""
    alike: defaultdict[object, list[Change]] = defaultdict(list)
    for change in changes:
        cause: object = change.text
        if case := change.case:
            first = [(finding.kind, finding.field) for finding in case.findings[:1]]
            cause = (change.text, case.backend, case.mode, *first)
            cause = (change.text, case.backend) if change.topic == "New cases" else cause
        alike[cause].append(change)

    def effort(change: Change) -> tuple[int, int]:
        """A case that also shows wrong outputs makes the better example."""
        if not change.case:
            return 0, 0
        kinds = {finding.kind for finding in change.case.findings}
        return -len(kinds), sum(map(len, change.case.repeat))

    def rank(group: Group) -> tuple[bool, int]:
        case = group.changes[0].case
        return not (case and case.findings), -len(group.changes)

    return sorted((Group(sorted(group, key=effort)) for group in alike.values()), key=rank)
