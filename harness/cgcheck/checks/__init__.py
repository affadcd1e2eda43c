"""Evidence in, findings out. Each module answers one question."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from cgcheck.checks.backends import wrong_backend
from cgcheck.checks.contents import stale_contents
from cgcheck.checks.failures import engine_failures
from cgcheck.checks.invariance import batch_dependence
from cgcheck.checks.launches import frozen_launches, rerun_mismatches, unrepeatable
from cgcheck.checks.modes import graphs_in_eager_runs, unequal_padding, wrong_mode
from cgcheck.checks.outputs import output_mismatches, reference_mismatches
from cgcheck.checks.padding import padding_leaks
from cgcheck.checks.pointers import changed_layouts, dangling_pointers, moved_pointers
from cgcheck.checks.ranks import first_of_all_ranks
from cgcheck.checks.writes import stray_writes, unknown_layouts
from cgcheck.core.evidence import Evidence
from cgcheck.core.finding import KINDS, Finding
from cgcheck.core.spec import EngineSpec

_EFFECTS_OF_AN_ADDRESS = {"stray-write", "padding-leak", "crash", "hang", "output-mismatch"}


def judge(engine: EngineSpec, evidence: Evidence) -> list[Finding]:
    """All findings, causes first. One that recurs is reported at its first step."""
    return first_of_each(findings_of_all_steps(engine, evidence), evidence)


def findings_of_all_steps(engine: EngineSpec, evidence: Evidence) -> list[Finding]:
    found = list(engine_failures(evidence))
    if evidence.facts:
        found += wrong_backend(engine, evidence.facts)
        found += unknown_layouts(evidence.facts)
        found += unequal_padding(evidence.steps)
        for step in evidence.steps:
            facts = evidence.facts.in_step(step)
            found += wrong_mode(engine, facts, step)
            found += graphs_in_eager_runs(step)
            stale = [*moved_pointers(step), *changed_layouts(step), *dangling_pointers(step)]
            found += stale
            found += (contents := list(stale_contents(step)))
            # Launches differ on healthy backends too, so they are blamed only if nothing else is.
            if all(finding.hazard for finding in (*stale, *contents)):
                found += frozen_launches(facts, step)
            found += stray_writes(facts, step)
            found += padding_leaks(facts, step)
            found += output_mismatches(facts, step)
            found += batch_dependence(facts, step)
            found += rerun_mismatches(facts, step)
            found += reference_mismatches(facts, step)
            found += unrepeatable(step)
    if any(finding.kind in _EFFECTS_OF_AN_ADDRESS and not finding.hazard for finding in found):
        return [replace(f, hazard=False) if f.doubtful else f for f in found]
    return found


def first_of_each(found: Iterable[Finding], evidence: Evidence) -> list[Finding]:
    """Causes first. A finding that recurs stays at its first step, with all of its requests."""
    alike: defaultdict[tuple[str, str, bool], list[Finding]] = defaultdict(list)
    for finding in found:
        alike[finding.kind, finding.field, finding.hazard].append(finding)
    first = []
    for findings in alike.values():
        requests = sorted({request for finding in findings for request in finding.requests})
        first.append(replace(first_of_all_ranks(findings, evidence), requests=tuple(requests)))
    return sorted(first, key=lambda finding: (finding.hazard, KINDS.index(finding.kind)))
