"""The narrowest known-failure entries that would excuse a run's failures."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from packaging.version import InvalidVersion, Version

from harness.core.finding import Finding, Kind
from harness.core.known import KnownFailure
from harness.results.known import follows
from harness.results.run import Case, Run

_NARROWING = ("mode", "batch", "padded")


def entries_for(run: Run, failures: Sequence[Case]) -> Iterator[KnownFailure]:
    """An entry fails any other case that it matches, so several share one only if it has none."""
    alike: defaultdict[tuple[str, tuple[Kind, ...]], list[Case]] = defaultdict(list)
    for case in failures:
        alike[case.engine, causes(case, run.strict)].append(case)
    # What a run of a few scenarios shows says nothing of the rest.
    whole = not (run.selection.only or run.selection.scenarios or run.selection.picked)
    for (engine, kinds), cases in alike.items():
        others = [c for c in run.cases if c.engine == engine and c.verdict != "unsupported"]
        shared = _shared(cases, others) if whole and not run.incomplete and cases[1:] else None
        scenarios = ({"scenario": case.id.rpartition("/")[2]} for case in cases)
        for case, keys in zip(cases, scenarios if shared is None else [shared], strict=False):
            first = next(f for f in _faults(case, run.strict) if f.kind in kinds)
            yield KnownFailure(
                case.backend,
                kinds if kinds[1:] else kinds[0],
                reason=_reason(case, first),
                vllm=_only(run.environment.vllm),
                capability=f"=={gpu}" if (gpu := run.environment.capability) else "",
                engine=engine.partition("/")[2],
                **keys,
            )


def causes(case: Case, strict: bool) -> tuple[Kind, ...]:
    """The kinds from which all its other faults follow."""
    faults = _faults(case, strict)
    roots = (f for f in faults if not any(follows(f, cause) for cause in faults))
    return tuple(dict.fromkeys(fault.kind for fault in roots))


def _faults(case: Case, strict: bool) -> list[Finding]:
    """One that only explains may be missing from the next run, so no entry rests on it."""
    return [f for f in case.findings if (strict or not f.hazard) and not f.only_explains]


def _shared(cases: list[Case], of_the_engine: list[Case]) -> dict[str, Any] | None:
    """All that they have in common, if no other case has that too."""
    values = ({getattr(case, key) for case in cases} for key in _NARROWING)
    keys = {key: each.pop() for key, each in zip(_NARROWING, values, strict=True) if len(each) == 1}
    matched = (c for c in of_the_engine if all(getattr(c, k) == v for k, v in keys.items()))
    return keys if len(list(itertools.islice(matched, len(cases) + 1))) == len(cases) else None


def _reason(case: Case, first: Finding) -> str:
    cause = next((f for f in case.findings if f.only_explains), first)
    return f"{cause.kind}: {cause.field or cause.message}"


def _only(version: str) -> str:
    """A development build changes its version with every commit, so it gets its whole release."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return ">=0"
    if parsed.is_prerelease:
        return f">={parsed.base_version}.dev0,<={parsed.base_version}"
    return f"=={parsed.public}"
