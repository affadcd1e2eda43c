"""A round is one fresh engine and its scenarios. No round depends on another, or on the clock."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random

from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges, changed_setup
from cgcheck.core.errors import BadInput
from cgcheck.core.features import can_have
from cgcheck.core.spec import EngineSpec, GraphSupport
from cgcheck.explore.generate import generate
from cgcheck.explore.random_limits import varied
from cgcheck.explore.trials import Trial, TrialRunner
from cgcheck.explore.variant import Variant
from cgcheck.planning.plan import Plan
from cgcheck.planning.planned_case import PlannedCase

Round = Callable[[TrialRunner], Iterator[Trial]]
_USUAL_BLOCK = 16


def _unforced(plan: Plan) -> list[PlannedCase]:
    """A saved scenario cannot force a mode."""
    if cases := [case for case in plan.cases if not (case.unsupported or case.engine.forced)]:
        return cases
    raise BadInput("the gate has no engine for the selected mode; pass --profile nightly")


def explorable(plan: Plan) -> dict[str, EngineSpec]:
    # A saved scenario can name only a setup of the matrix, not one that another has changed.
    running = (case for case in _unforced(plan) if not case.scenario.engine)
    engines = {case.engine.id: case.engine for case in running if case.mode == case.engine.mode}
    if not engines:
        raise BadInput("the selected engines belong to one scenario; name the setup they come from")
    return engines


def plain_rounds(plan: Plan, seed: int) -> Iterator[Round]:
    """Endless. Each engine has a turn before any has a second, and the backends alternate."""
    engines = explorable(plan)
    return (
        functools.partial(
            play,
            plan,
            Variant(engine, support_of(plan, engine), EngineChanges()),
            Random(f"{seed} {engine.id} {lap}"),
        )
        for lap in itertools.count()
        for engine in _in_turns(Random(f"{seed} {lap}"), engines)
    )


def play(
    plan: Plan, plain: Variant, rng: Random, runner: TrialRunner, share: float = 1
) -> Iterator[Trial]:
    """`share` is that of a round's steps."""
    most = plan.matrix.explore
    variant = varied(rng, plain, most, plan.options.engine)
    blocks: Sequence[int] = [_USUAL_BLOCK]
    left = share * most.steps_a_round
    while left > 0 and (scenario := generate(rng, variant, blocks, most.steps_a_scenario)):
        yield (trial := runner.run(variant, scenario))
        # What an engine does after a failure says nothing new.
        if trial.symptoms or not trial.evidence.facts:
            return
        blocks = trial.evidence.facts.block_sizes or blocks
        left -= len(scenario.steps)


def _in_turns(rng: Random, engines: Mapping[str, EngineSpec]) -> Iterator[EngineSpec]:
    by_backend = defaultdict(list)
    for name in rng.sample(sorted(engines), len(engines)):
        by_backend[engines[name].backend].append(engines[name])
    return filter(None, itertools.chain(*itertools.zip_longest(*by_backend.values())))


def given_rounds(plan: Plan) -> Iterator[Round]:
    """The user's own scenarios, on each engine that `--scenarios` would run them on."""
    by_engine = defaultdict(list)
    for case in _unforced(plan):
        by_engine[case.engine.id].append(case)
    return (functools.partial(_given, plan, cases) for cases in by_engine.values())


def _given(plan: Plan, cases: list[PlannedCase], runner: TrialRunner) -> Iterator[Trial]:
    variant = _variant_of(cases[0], plan)
    for case in cases:
        yield (trial := runner.run(variant, case.scenario))
        if not trial.evidence.facts:
            return
        if trial.symptoms:
            runner.close()


def _variant_of(case: PlannedCase, plan: Plan) -> Variant:
    changes = replace(case.scenario.engine or EngineChanges(), setup=None)
    setups = (e.setup for e in plan.matrix.entries if can_have(e.setup, changes.features))
    base = next(s for s in setups if changed_setup(s, changes).name == case.engine.setup.name)
    return Variant(replace(case.engine, setup=base), support_of(plan, case.engine), changes)


def support_of(plan: Plan, engine: EngineSpec) -> GraphSupport:
    backend = next(each for each in plan.host.survey.backends if each.name == engine.backend)
    return next(
        offer.graph_support for offer in backend.accepted if offer.setup == engine.setup.name
    )
