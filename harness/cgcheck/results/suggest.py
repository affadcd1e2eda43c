"""The narrowest known-failure entries that would excuse a run's failures."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from packaging.version import InvalidVersion, Version

from cgcheck.bugs.matcher import CARRIED_OVER, CAUSES, detail_of
from cgcheck.core.finding import DEATHS, Finding
from cgcheck.core.known import Bounds, RequestFilter
from cgcheck.planning.selection import scenario_of
from cgcheck.results.known_files import Entry
from cgcheck.results.run import Case, Run

_NARROWING = ("mode", "batch", "padded")
_LONGEST_EXCEPTION = 120


def entries_for(run: Run, failures: Sequence[Case]) -> Iterator[Entry]:
    """An entry fails any other case that it matches, so several share one only if it has none."""
    alike: defaultdict[object, list[Case]] = defaultdict(list)
    for case in failures:
        causes = [f for f in faults_of(case, run.strict) if f.kind in CAUSES]
        alike[case.engine, _patterns(causes or faults_of(case, run.strict))].append(case)
    # What a run of a few scenarios shows says nothing of the rest.
    whole = not (run.selection.only or run.selection.scenarios or run.selection.picked)
    for cases in alike.values():
        engine = cases[0].engine
        others = [c for c in run.cases if c.engine == engine and c.verdict != "unsupported"]
        if (
            whole
            and not run.incomplete
            and cases[1:]
            and (keys := _shared(cases, others)) is not None
        ):
            yield _entry(run, cases, keys)
        else:
            for case in cases:
                own = {"scenario": scenario_of(case.id), "request": _wrong(case, run.strict)}
                yield _entry(run, [case], own)


def faults_of(case: Case, strict: bool) -> list[Finding]:
    """One that only explains may be missing from the next run, so no entry rests on it."""
    return [finding for finding in case.findings if finding.is_a_fault(strict)]


def _entry(run: Run, cases: list[Case], keys: dict[str, Any]) -> Entry:
    """It keeps the reason and the link of an entry or a record that came near."""
    near = (
        bug for case in cases for bug in case.bugs if bug.outcome in ("other version", "partly")
    )
    bug = next(near, None)
    faults = [fault for case in cases for fault in faults_of(case, run.strict)]
    cause = next((f for f in cases[0].findings if f.only_explains), faults[0])
    return Entry(
        _patterns(faults),
        cases[0].backend,
        f"=={gpu}" if (gpu := run.environment.capability) else "",
        engine=cases[0].engine.partition("/")[2],
        reason=bug.reason if bug else f"{cause.kind}: {cause.field or cause.message}",
        link=bug.link if bug else "",
        vllm=_only(run.environment.vllm),
        **keys,
    )


def _patterns(faults: Sequence[Finding]) -> tuple[str, ...]:
    def pattern(fault: Finding) -> str:
        detail = detail_of(fault)
        if fault.kind in DEATHS:  # Sizes and line numbers change from run to run.
            detail = re.sub(r"(\W*\b(0x[0-9a-f]+|\d+)\b)+", "*", detail)[:_LONGEST_EXCEPTION]
            detail = detail.rstrip("*") + "*"
        return f"{fault.kind}: {detail}" if detail else fault.kind

    return tuple(dict.fromkeys(map(pattern, faults)))


def _wrong(case: Case, strict: bool) -> RequestFilter | None:
    """The requests with wrong rows, if those are all that it has. Stale memory may spoil any."""
    faults = faults_of(case, strict)
    if not all(fault.check in CARRIED_OVER and fault.requests for fault in faults):
        return None
    numbers = sorted({request for fault in faults for request in fault.requests})
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in pairs] for _, pairs in runs)
    return RequestFilter(number=tuple(Bounds(each[0], each[-1]) for each in ranges))


def _shared(cases: list[Case], of_the_engine: list[Case]) -> dict[str, Any] | None:
    """All that they have in common, if no other case has that too."""
    values = ({getattr(case, key) for case in cases} for key in _NARROWING)
    keys = {key: each.pop() for key, each in zip(_NARROWING, values, strict=True) if len(each) == 1}
    matched = (c for c in of_the_engine if all(getattr(c, k) == v for k, v in keys.items()))
    return keys if len(list(itertools.islice(matched, len(cases) + 1))) == len(cases) else None


def _only(version: str) -> str:
    """A development build changes its version with every commit, so it gets its whole release."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return ">=0"
    if parsed.is_prerelease:
        return f">={parsed.base_version}.dev0,<={parsed.base_version}"
    return f"=={parsed.public}"
