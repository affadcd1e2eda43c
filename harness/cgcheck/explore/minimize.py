"""Shrinks a scenario, and the changes to its engine, for as long as it fails."""

import dataclasses
from collections.abc import Callable, Iterator

from msgspec.structs import asdict, replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.explore.shrink_edits import MOVES
from cgcheck.explore.variant import Variant
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.script import Action, Script, script_of

_BLOCKS = (16, 64, 256)


def size_of(scenario: Scenario) -> tuple[int, ...]:
    """Steps, requests and tokens, and then what makes two of one size harder to read."""
    queries = [query for step in scenario.steps for query in step.queries]
    contexts, tokens = scenario.contexts, sum(query.count for query in queries)
    oddities = len(scenario.shares) + sum(len(step.preempted) for step in scenario.steps)
    oddities += sum(len(step.pauses) for step in scenario.steps)
    oddities += sum(query.rejected + (not query.decode) for query in queries)
    everything = sum(contexts.values()) + tokens
    return len(scenario.steps), len(contexts), everything, len(queries), oddities, tokens


def smaller_scenarios(
    variant: Variant, scenario: Scenario, fails: Callable[[Scenario], object]
) -> Iterator[Scenario]:
    """Each fails, and is smaller than the one before. No single move improves on the last."""
    tried = set()

    def improved(scripts: Iterator[Script]) -> Scenario | None:
        size = size_of(scenario)
        for candidate in filter(None, map(variant.case_of, scripts)):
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


def simpler_engines(variant: Variant, scenario: Scenario) -> Iterator[tuple[Variant, Scenario]]:
    """Each undoes or lessens a change. Trying one takes the start of an engine."""
    script = script_of(scenario)
    for changes, edited in _simpler(variant, script):
        simpler = dataclasses.replace(variant, changes=changes)
        edited = _with_drafts(edited, variant.spec.setup.drafts, simpler.spec.setup.drafts)
        case = None if simpler.spec.id == variant.spec.id else simpler.case_of(edited)
        if case and size_of(case)[:2] <= size_of(scenario)[:2]:
            yield simpler, case


def _simpler(variant: Variant, script: Script) -> Iterator[tuple[EngineChanges, Script]]:
    changes, plain = variant.changes, EngineChanges()
    yield plain, script
    for key, default in asdict(plain).items():
        yield replace(changes, **{key: default}), script
    for feature in changes.features:
        yield replace(changes, features=tuple(f for f in changes.features if f != feature)), script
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

    def edit(action: Action) -> Action:
        tokens = 1 + new if action.tokens == 1 + old else min(action.tokens, 1 + new)
        return action.resized(tokens) if action.verb == "decode" else action

    return script.edited(edit)


def _cut(script: Script, cut: int) -> Script:
    """What was near the model's end stays as near."""
    contexts = {n: size - cut if size > cut else size for n, size in script.contexts.items()}
    shorter = script.edited(lambda a: a._replace(tokens=a.tokens - cut) if a.tokens > cut else a)
    return shorter._replace(contexts=contexts)
