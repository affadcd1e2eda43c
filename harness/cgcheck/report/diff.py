"""What changed between two runs. Addresses and timings never count."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.bugs.records import intermittent_bugs
from cgcheck.core.errors import BadInput
from cgcheck.core.finding import Finding
from cgcheck.planning.selection import Selection
from cgcheck.results.run import Case, Run

Topic = Literal[
    "Regressions",
    "Failures",
    "Missing cases",
    "New hazards",
    "Errors that grew",
    "Other changes",
    "Address stability",
    "Hazards",
    "Fixes",
    "New cases",
    "Environment",
]
"""In the order of the report, which has what needs action first."""
_GROWTH, _GROWTH_BELOW_NOISE = 1.5, 100
_GROWTH_OF_AN_ENGINE, _FEWEST_CASES = 1.25, 5
"""Other kernels move each case's error up or down, but hardly the median of an engine's."""


class Change(Struct, frozen=True):
    topic: Topic
    text: str
    case: Case | None = None


def changes(old: Run | None, new: Run) -> list[Change]:
    if old is None:
        return [change for case in new.cases for change in _standing(case, case.verdict)]
    if old.environment.emulated != new.environment.emulated:
        raise BadInput(
            f"an emulated run cannot be compared with one on a GPU: the old run's device is "
            f"{old.environment.device!r}, and the new one's is {new.environment.device!r}"
        )
    before = {case.key: case for case in old.cases}
    noise = {engine.id: engine.noise for engine in new.engines}
    varying = {case.engine for case in old.cases if case.findings and _is_unrepeatable(case)}
    intermittent = intermittent_bugs()
    found: list[Change] = []
    ratios: defaultdict[str, list[float]] = defaultdict(list)
    # Another kind of GPU lacks some backends and setups, and has other kernels for the rest.
    alike = old.environment.has_the_kernels_of(new.environment)
    for case in new.cases:
        if earlier := before.pop(case.key, None):
            engine, both_pass = case.engine, earlier.verdict == case.verdict == "pass"
            found += () if both_pass else _verdict_changes(earlier, case, alike, intermittent)
            if alike and earlier.checks != case.checks:
                found += _lost_checks(earlier, case, engine in varying)
            if alike and both_pass and earlier.error is not None and case.error:
                if engine not in varying and _grew(earlier.error, case.error, noise.get(engine, 0)):
                    text = f"{earlier.error:.3g} -> {case.error:.3g}"
                    found.append(Change("Errors that grew", text, case))
                if earlier.error:
                    ratios[engine].append(case.error / earlier.error)
        else:
            topic: Topic = "Regressions" if case.verdict == "fail" else "New cases"
            found.append(Change(topic, f"new, {case.verdict}", case))
        found += _hazards(earlier, case) if case.findings else ()
    selected = _selected(old.selection, new.selection)
    for case in filter(selected, before.values()):
        gone = replace(case, findings=(), reason="", repeat=())
        if new.incomplete:
            found.append(Change("Missing cases", "not reached", gone))
        elif alike:
            found.append(Change("Regressions", f"{case.verdict} -> vanished", gone))
        else:
            found.append(Change("Other changes", "not on this GPU", gone))
    found += _growth_of_engines(ratios)
    found += _stability(old, new)
    found += [Change("Environment", text) for text in old.environment.changes_to(new.environment)]
    return found


def _standing(case: Case, text: str) -> Iterator[Change]:
    if case.verdict in ("fail", "error"):
        yield Change("Failures", text, case)
    elif any(finding.hazard for finding in case.findings):
        yield Change("Hazards", text, case)


def _verdict_changes(old: Case, new: Case, alike: bool, intermittent: set[str]) -> Iterator[Change]:
    text = f"{old.verdict} -> {new.verdict}"
    match old.verdict, new.verdict:
        case "fail", "fail" if _fault_kinds(new) - _fault_kinds(old):
            yield Change("Regressions", "fails in a new way", new)
        case ("fail", "fail") | ("error", "error"):
            yield Change("Failures", f"{new.verdict}, as before", new)
        case was, now if was == now:
            pass
        case ("pass", "known") | ("known", "pass") if _by_chance(intermittent, old, new):
            yield Change("Other changes", f"{text}, by chance", new)
        case "pass" | "known", "known" | "unsupported" if not alike:
            yield Change("Other changes", text, new)
        case (_, "fail") | ("pass", "known" | "error") | ("pass" | "known", "unsupported"):
            yield Change("Regressions", text, new)
        case _, "pass":
            yield Change("Fixes", text, new)
        case _:
            yield Change("Other changes", text, new)


def _by_chance(intermittent: set[str], *cases: Case) -> bool:
    """A signature alone might hide a new fault, so the bug's patch must have proved it."""
    met = [bug for case in cases for bug in case.bugs]
    return bool(met) and all(bug.name in intermittent and bug.outcome == "proved" for bug in met)


def _fault_kinds(case: Case) -> set[str]:
    """A cause that is found in one run may be missed in the next."""
    return {finding.kind for finding in case.findings if finding.is_a_fault()}


def _hazards(old: Case | None, new: Case) -> Iterator[Change]:
    def name(finding: Finding) -> tuple[str, str]:
        return finding.kind, finding.field

    hazards = [finding for finding in new.findings if finding.hazard]
    seen = set(map(name, old.findings)) if old and hazards else set()
    if fresh := tuple(hazard for hazard in hazards if name(hazard) not in seen):
        yield Change("New hazards", new.verdict, replace(new, findings=fresh))


def _lost_checks(old: Case, new: Case, varies: bool) -> Iterator[Change]:
    """Where an engine's bits have always varied, chance decides which cases get exact checks."""
    lost = [check for check in old.checks if check not in new.checks]
    listed = new.checks or new.waived  # A result of the first release lists none.
    if lost and listed and old.verdict in ("pass", "known") and new.verdict == "pass":
        by_chance = varies and _is_unrepeatable(new) and set(lost) <= {"poison", "bits"}
        why = dict.fromkeys(filter(None, map(new.waived.get, lost)))
        text = f"passes without {', '.join(lost)}" + (f" ({'; '.join(why)})" if why else "")
        yield Change("Other changes" if by_chance else "Regressions", text, new)


def _is_unrepeatable(case: Case) -> bool:
    return any(finding.kind == "unrepeatable" for finding in case.findings)


def _grew(old: float, new: float, noise: float) -> bool:
    """Below the noise, other kernels alone can double an error."""
    return new > old * (_GROWTH if new > noise else _GROWTH_BELOW_NOISE)


def _growth_of_engines(ratios: dict[str, list[float]]) -> Iterator[Change]:
    """`ratios` has, by engine, each passing case's new error over its old one."""
    for engine, own in ratios.items():
        if len(own) >= _FEWEST_CASES and (ratio := statistics.median(own)) > _GROWTH_OF_AN_ENGINE:
            yield Change("Errors that grew", f"{engine}: {ratio:.2f} times, in its median case")


def _selected(old: Selection, new: Selection) -> Callable[[Case], bool]:
    """Which of the old cases the new run should have."""
    other_engines = (old.model, old.engine_args) != (new.model, new.engine_args)
    narrower = old.profile != new.profile and (old.profile, new.profile) != ("gate", "nightly")
    if new.picked or other_engines or narrower:
        return lambda case: False
    if new.files and new.files == old.files:
        # A scenario that was taken out of the same files has vanished.
        new = replace(new, scenarios=())
    elif old.scenarios and not new.scenarios:
        return lambda case: False
    return lambda case: new.covers(case.backend.strip(), case.mode, case.id)


def _stability(old: Run, new: Run) -> Iterator[Change]:
    """A tensor may move in a few cases only, so its absence counts only among the same cases."""
    before = {engine.id: engine for engine in old.engines}
    pairs = [(before[each.id], each) for each in new.engines if each.id in before]
    changed = [(earlier, each) for earlier, each in pairs if earlier.moving != each.moving]
    if not changed:
        return
    old_cases, new_cases = _cases_by_engine(old), _cases_by_engine(new)
    for earlier, engine in changed:
        was, now = old_cases[engine.id], new_cases[engine.id]
        for field in sorted(set(earlier.stable) & set(engine.moving)) if was >= now else ():
            yield Change("Address stability", f"{engine.id}: {field} moves now")
        for field in sorted(set(earlier.moving) & set(engine.stable)) if now >= was else ():
            yield Change("Address stability", f"{engine.id}: {field} stays now")


def _cases_by_engine(run: Run) -> dict[str, set[str]]:
    cases: defaultdict[str, set[str]] = defaultdict(set)
    for case in run.cases:
        cases[case.engine].add(case.key)
    return cases
