"""Which scenarios an engine of a twin runs."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from cgcheck.core.spec import EngineSpec, Setup
from cgcheck.planning.assignment import fits
from cgcheck.planning.matrix import Matrix, MatrixEntry
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.script import Action, script_of


def of_the_gate(matrix: Matrix, setup: Setup) -> Iterator[Scenario]:
    """With the setup's own number of drafts, since only that has decode graphs.

    The small ones come first, so that a failure shows early and workers end together.
    """
    slow = setup.ranks.count > 1 and matrix.few
    all_drafts = max(scenario.drafts for scenario in matrix.scenarios)
    for scenario in sorted((*matrix.scenarios, *matrix.of_other_kinds), key=_tokens):
        if scenario.engine or (slow and not scenario.ranks and scenario.name not in matrix.few):
            continue
        if not (scenario.drafts and setup.drafts) or setup.drafts == all_drafts:
            yield scenario
        elif redrafted := _redrafted(scenario, all_drafts, setup.drafts):
            yield replace(redrafted, name=scenario.name)


def without_drafts(scenario: Scenario) -> Scenario:
    """For a line that has given up its speculation."""
    plain = _redrafted(scenario, scenario.drafts, 0) if scenario.drafts else None
    return replace(plain, name=scenario.name) if plain else scenario


def fitting(engine: EngineSpec, scenarios: Iterable[Scenario]) -> list[Scenario]:
    """Of two with one name, the first that fits."""
    found: dict[str, Scenario] = {}
    for scenario in scenarios:
        if scenario.slug not in found and fits([MatrixEntry(engine.setup, ())], scenario):
            found[scenario.slug] = scenario
    return list(found.values())


def _tokens(scenario: Scenario) -> int:
    return sum({q.request: q.end for step in scenario.steps for q in step.queries}.values())


def _redrafted(scenario: Scenario, old: int, new: int) -> Scenario | None:
    def edit(action: Action) -> Action:
        if action.verb not in ("decode", "pad"):
            return action
        drafts = action.tokens - 1
        resized = action.resized(1 + (new if drafts == old else min(drafts, new)))
        if action.verb == "pad" and not new:
            return resized._replace(verb="prompt")
        all_rejected = action.rejected == drafts
        return resized._replace(rejected=resized.tokens - 1) if all_rejected else resized

    return script_of(scenario).edited(edit).scenario()
