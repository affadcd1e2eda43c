"""Shrinks a scenario, and the changes to its engine, for as long as it fails."""

import dataclasses
from collections.abc import Callable, Iterator

from msgspec.structs import asdict, replace

from harness.explore.moves import MOVES
from harness.explore.script import Script, script_of
from harness.explore.target import Target
from harness.scenario import OwnEngine, Scenario

_BLOCKS = (16, 64, 256)


def size_of(scenario: Scenario) -> tuple[int, ...]:
    """Steps, requests and tokens, and then what makes two of one size harder to read."""
    queries = [query for step in scenario.steps for query in step.queries]
    contexts, tokens = scenario.contexts, sum(query.count for query in queries)
    oddities = len(scenario.shares) + sum(len(step.preempted) for step in scenario.steps)
    oddities += sum(query.rejected + (not query.decode) for query in queries)
    everything = sum(contexts.values()) + tokens
    return len(scenario.steps), len(contexts), everything, len(queries), oddities, tokens


def smaller_scenarios(
    target: Target, scenario: Scenario, fails: Callable[[Scenario], object]
) -> Iterator[Scenario]:
    """Each fails, and is smaller than the one before. No single move improves on the last."""
    tried = set()

    def improved(scripts: Iterator[Script]) -> Scenario | None:
        size = size_of(scenario)
        for candidate in filter(None, map(target.case_of, scripts)):
            if (
                size_of(candidate) < size
                and (key := (candidate.steps, candidate.shares)) not in tried
            ):
                tried.add(key)
                if fails(candidate):
                    return candidate
        return None

    before = None
    while scenario is not before:
        before = scenario
        for move in MOVES:
            while smaller := improved(iter(move(script_of(scenario)))):
                yield (scenario := smaller)


def simpler_engines(target: Target, scenario: Scenario) -> Iterator[tuple[Target, Scenario]]:
    """Each undoes or lessens a change. Trying one takes the start of an engine."""
    script = script_of(scenario)
    for changes, edited in _simpler(target, script):
        simpler = dataclasses.replace(target, changes=changes)
        case = None if simpler.spec.id == target.spec.id else simpler.case_of(edited)
        if case and size_of(case)[:2] <= size_of(scenario)[:2]:
            yield simpler, case


def _simpler(target: Target, script: Script) -> Iterator[tuple[OwnEngine, Script]]:
    changes, plain = target.changes, OwnEngine()
    redrafted = _with_drafts(script, target.spec.setup.drafts, target.base.setup.drafts)
    yield plain, redrafted
    for key, default in asdict(plain).items():
        yield replace(changes, **{key: default}), redrafted if key == "drafts" else script
    if len(changes.options) > 1:
        for option in changes.options:
            rest = {key: value for key, value in changes.options.items() if key != option}
            yield replace(changes, options=rest), script
    if changes.capture_sizes and len(changes.capture_sizes) > 1:
        for size in changes.capture_sizes:
            yield replace(changes, capture_sizes=(size,)), script
    if length := changes.max_model_len:
        for shorter in sorted({length % block + block for block in _BLOCKS if 2 * block < length}):
            yield replace(changes, max_model_len=shorter), _cut(script, length - shorter)


def _with_drafts(script: Script, old: int, new: int) -> Script:
    """A decode that had all of the engine's drafts keeps having all."""
    steps = [
        [
            act._replace(tokens=tokens, rejected=min(act.rejected, tokens - 1))
            if act.verb == "decode"
            else act
            for act in step
            for tokens in [1 + new if act.tokens == 1 + old else min(act.tokens, 1 + new)]
        ]
        for step in script.steps
    ]
    return script._replace(steps=steps)


def _cut(script: Script, cut: int) -> Script:
    """What was near the model's end stays as near."""
    steps = [
        [act._replace(tokens=act.tokens - cut) if act.tokens > cut else act for act in step]
        for step in script.steps
    ]
    contexts = {n: size - cut if size > cut else size for n, size in script.contexts.items()}
    return Script(contexts, steps, script.shares)
