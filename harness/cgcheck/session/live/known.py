"""Holds a live step's findings against the known bugs, by their signatures."""

from collections.abc import Sequence

from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.matcher import Matcher
from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.evidence import Evidence
from cgcheck.core.finding import Finding
from cgcheck.core.known import BugMet
from cgcheck.core.live import LiveBatch, LiveFacts
from cgcheck.core.spec import EngineSpec
from cgcheck.core.step import Role
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.scenarios.scenario import Scenario


def bugs_behind(
    finding: Finding, beside: Sequence[Finding], batch: LiveBatch, facts: LiveFacts
) -> tuple[BugMet, ...]:
    """`beside` are the worker's other findings, which may be this one's cause."""
    roles: list[Role] = ["target", finding.at.role if finding.at else "target"]
    steps = [batch.evidence(role, facts.rank) for role in dict.fromkeys(roles)]
    engine = EngineSpec(facts.backend, facts.setup, facts.graphs)
    case = PlannedCase(engine, Scenario("live", (batch.step(),)), None)
    evidence = Evidence(steps=steps, choices=facts.choices)
    matcher = Matcher(case, evidence, facts.environment.capability)
    vllm = InstalledVllm(facts.environment, facts.package)
    return tuple(
        BugMet(bug.name, "signature", bug.reason, bug.link)
        for bug in built_in_bugs()
        if any(matcher.explains(seen, finding, beside) for seen in matcher.sightings(bug))
        and not (vllm.why_not(bug) or vllm.has_the_patch_of(bug))
    )
