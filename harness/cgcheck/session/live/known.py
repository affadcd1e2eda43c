"""Holds a live step's findings against the known bugs, by their signatures."""

from collections.abc import Sequence

from msgspec.structs import replace

from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.matcher import Matcher
from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.evidence import Evidence, StepEvidence
from cgcheck.core.finding import Finding
from cgcheck.core.known import BugMet
from cgcheck.core.live import LiveBatch, LiveFacts
from cgcheck.core.spec import EngineSpec
from cgcheck.core.step import Role, Step
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.scenarios.scenario import Scenario


def bugs_behind(
    finding: Finding, beside: Sequence[Finding], batch: LiveBatch, facts: LiveFacts
) -> tuple[BugMet, ...]:
    """`beside` are the worker's other findings, which may be this one's cause."""
    roles: list[Role] = ["target", finding.at.role if finding.at else "target"]
    steps = [batch.evidence(role, facts.rank) for role in dict.fromkeys(roles)]
    steps = [*([_earlier(batch.before, batch, facts)] if batch.before else []), *steps]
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


def _earlier(batch: LiveBatch, later: LiveBatch, facts: LiveFacts) -> StepEvidence:
    """Its requests have their numbers in the `later` step."""
    numbers = {name: n for n, name in enumerate(dict.fromkeys([*later.names, *batch.names]))}
    seen, queries = batch.evidence("target", facts.rank), []
    for query, name, length in zip(
        seen.step.queries, batch.names, batch.prompt_lengths, strict=True
    ):
        padded = bool(query.start < length < query.end)
        decode = query.decode or padded
        queries.append(replace(query, request=numbers[name], decode=decode, placeholders=padded))
    return replace(seen, step=Step(tuple(queries)))
