"""Decides whether known bugs account for all that went wrong in a case.

A bug whose patch applies must prove it: the case has to pass with the patch. Any other bug excuses
only its signature.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.matcher import Matcher, Sighting, kinds_of, quotes_crash
from cgcheck.bugs.proofs import RunPatched
from cgcheck.checks import findings_of_all_steps, first_of_each
from cgcheck.core.evidence import Evidence
from cgcheck.core.finding import DEATHS, Finding
from cgcheck.core.known import BugMet, KnownBug, Outcome
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.overlay import Sources

_MISFITS = ("NameError", "AttributeError", "TypeError", "SyntaxError", "IndentationError")


class Excuse(NamedTuple):
    bugs: tuple[BugMet, ...]
    left: list[Finding]
    """The faults that no known bug accounts for."""
    evidence: Evidence
    """That of the run which has them."""
    patched: bool = False
    """That run had patches."""
    notes: tuple[str, ...] = ()
    """About bugs that would match, but not on this vLLM."""


class _Attempt:
    """One run of a case, with or without patches."""

    def __init__(self, case: PlannedCase, evidence: Evidence, strict: bool, gpu: str) -> None:
        self.evidence, self.matcher = evidence, Matcher(case, evidence, gpu)
        self._findings = findings_of_all_steps(case.engine, evidence)
        self.faults = [f for f in self._findings if f.is_a_fault(strict)]

    def sightings(self, bugs: Iterable[KnownBug]) -> list[Sighting]:
        return [seen for bug in bugs for seen in self.matcher.sightings(bug)]

    def explaining(
        self, sightings: Iterable[Sighting], faults: Sequence[Finding]
    ) -> list[Sighting]:
        return [seen for seen in sightings if any(self._explains(seen, f) for f in faults)]

    def unexplained(self, sightings: Sequence[Sighting]) -> list[Finding]:
        return [f for f in self.faults if not any(self._explains(seen, f) for seen in sightings)]

    def _explains(self, seen: Sighting, fault: Finding) -> bool:
        return self.matcher.explains(seen, fault, self._findings)


class KnownBugs:
    def __init__(
        self, bugs: Iterable[KnownBug], vllm: InstalledVllm, own_engines: bool = True
    ) -> None:
        """Built-in records say what must fail only of the matrix's `own_engines`."""
        self._vllm, self._gpu, self._all = vllm, vllm.environment.capability, tuple(bugs)
        self._current = [bug for bug in self._all if not vllm.why_not(bug)]
        self._expected = [
            bug
            for bug in self._current
            if not bug.built_in or (own_engines and vllm.runs_where_it_was_seen(bug))
        ]

    def excuse(
        self, case: PlannedCase, evidence: Evidence, strict: bool, run_patched: RunPatched | None
    ) -> Excuse:
        """Of a case with faults. Without `run_patched`, all bugs go by their signatures."""
        first = last = _Attempt(case, evidence, strict, self._gpu)
        applied: list[KnownBug] = []
        unprovable: list[KnownBug] = []
        while True:
            sightings = last.sightings(bug for bug in self._current if bug not in applied)
            sightings = [seen for seen in sightings if not self._vllm.has_the_patch_of(seen.bug)]
            provable = [
                seen
                for seen in sightings
                if run_patched and seen.bug not in unprovable and self._patched(*applied, seen.bug)
            ]
            left = last.unexplained([seen for seen in sightings if seen not in provable])
            if not (run_patched and (more := _worth_patching(last, provable, left))):
                break
            sources = self._patched(*applied, *more)
            if sources and _has_run(patched := run_patched(sources)):
                last, applied = _Attempt(case, patched, strict, self._gpu), [*applied, *more]
            else:
                unprovable += more
        fitting = _bugs_of(last.explaining(sightings, last.faults))
        if left:
            return self._refusal(first, last, sightings, applied, fitting)
        by_signature = (bug for bug in fitting if bug not in _bugs_of(provable))
        bugs = *_met(applied, "proved"), *_met(by_signature, "signature")
        return Excuse(bugs, [], last.evidence, bool(applied))

    def with_known_crash(self, case: PlannedCase, evidence: Evidence) -> Evidence:
        """A model that raises as it loads is an error, unless a record quotes that exception."""
        failure = evidence.failure
        if not (failure and failure.kind == "error" and failure.exception and not evidence.facts):
            return evidence
        matcher = Matcher(case, evidence, self._gpu)
        triggers = (seen.trigger for bug in self._current for seen in matcher.sightings(bug))
        if not any(quotes_crash(trigger, failure.cause) for trigger in triggers):
            return evidence
        return replace(evidence, failure=replace(failure, kind="crash"))

    def missed_by(self, case: PlannedCase, evidence: Evidence) -> tuple[BugMet, ...]:
        """Of a case without faults, the bugs that it should have shown."""
        matcher, vllm = Matcher(case, evidence, self._gpu), self._vllm
        missed = [bug for bug in self._expected if matcher.must_fail(bug)]
        unexpected = [bug for bug in missed if vllm.is_confirmed_with(bug)]
        fixed = (bug for bug in missed if bug not in unexpected and vllm.may_have_fixed(bug))
        return *_met(unexpected, "unexpected pass"), *_met(fixed, "seems fixed")

    def _patched(self, *bugs: KnownBug) -> Sources | None:
        patches = tuple(bug.patch for bug in bugs)
        return self._vllm.sources_with(patches) if all(patches) else None

    def _refusal(
        self,
        first: _Attempt,
        last: _Attempt,
        sightings: list[Sighting],
        applied: list[KnownBug],
        fitting: list[KnownBug],
    ) -> Excuse:
        """Names the bugs that came near."""
        partly = [*applied, *fitting]
        set_off = (bug for bug in _bugs_of(first.sightings(self._current)) if bug not in partly)
        others = first.sightings(filter(self._vllm.why_not, self._all))
        expired = _bugs_of(first.explaining(others, first.faults))
        bugs = *_met(partly, "partly"), *_met(expired, "other version"), *_met(set_off, "set off")
        left = first_of_each(last.unexplained(sightings), last.evidence)
        notes = tuple(f"{bug.name} would match, but {self._vllm.why_not(bug)}" for bug in expired)
        return Excuse(bugs, left, last.evidence, bool(applied), notes)


def _worth_patching(
    attempt: _Attempt, provable: list[Sighting], left: list[Finding]
) -> list[KnownBug]:
    """No bug is, if a fault is of a kind that none gives. Those that fit best are tried first."""
    kinds = {fault.kind for fault in left}
    candidates = [seen for seen in provable if kinds & kinds_of(seen.trigger)]
    if kinds.difference(*(kinds_of(seen.trigger) for seen in candidates)):
        return []
    return _bugs_of(attempt.explaining(candidates, left) or candidates)


def _has_run(patched: Evidence) -> bool:
    """A patch may find its place in another vLLM, and still not fit the code around it."""
    if not (failure := patched.failure):
        return True
    return failure.kind in DEATHS and not failure.exception.startswith(_MISFITS)


def _bugs_of(sightings: Iterable[Sighting]) -> list[KnownBug]:
    return list({id(seen.bug): seen.bug for seen in sightings}.values())


def _met(bugs: Iterable[KnownBug], outcome: Outcome) -> Iterator[BugMet]:
    return (BugMet(bug.name, outcome, bug.reason, bug.link) for bug in bugs)
