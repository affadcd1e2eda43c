"""A round is one fresh engine and its scenarios. No round depends on another, or on the clock."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random

from msgspec.structs import replace

from harness.errors import BadInput
from harness.explore.edges import varied
from harness.explore.generate import generate
from harness.explore.lab import Lab, Trial
from harness.explore.target import Target
from harness.matrix import PlannedCase
from harness.matrix_file import Matrix
from harness.own_engine import changed_setup
from harness.plugin.plan import Plan
from harness.scenario import OwnEngine
from harness.spec import Claim, EngineSpec

Round = Callable[[Lab], Iterator[Trial]]
_USUAL_BLOCK = 16


def generated_rounds(plan: Plan, matrix: Matrix, seed: int) -> Iterator[Round]:
    """Endless. Each engine has a turn before any has a second, and the backends alternate."""
    # A saved scenario can name only a setup of the matrix, not one that another has changed.
    running = (case for case in plan.cases if not (case.unsupported or case.scenario.engine))
    engines = {case.engine.id: case.engine for case in running}
    if not engines:
        raise BadInput("the selected engines belong to one scenario; name the setup they come from")

    def of(engine: EngineSpec, lap: int) -> Round:
        def run(lab: Lab) -> Iterator[Trial]:
            rng, reach = Random(f"{seed} {engine.id} {lap}"), matrix.reach
            target = varied(rng, engine, _claim(plan, engine), reach, plan.request.engine)
            blocks: Sequence[int] = [_USUAL_BLOCK]
            steps = 0
            while steps < reach.steps_a_round and (
                scenario := generate(rng, target, blocks, reach.steps_a_scenario)
            ):
                yield (trial := lab.run(target, scenario))
                # What an engine does after a failure says nothing new.
                if trial.symptoms or not trial.evidence.facts:
                    return
                blocks = trial.evidence.facts.block_sizes or blocks
                steps += len(scenario.steps)

        return run

    return (
        of(engine, lap)
        for lap in itertools.count()
        for engine in _in_turns(Random(f"{seed} {lap}"), engines)
    )


def _in_turns(rng: Random, engines: Mapping[str, EngineSpec]) -> Iterator[EngineSpec]:
    by_backend = defaultdict(list)
    for name in rng.sample(sorted(engines), len(engines)):
        by_backend[engines[name].backend].append(engines[name])
    return filter(None, itertools.chain(*itertools.zip_longest(*by_backend.values())))


def given_rounds(plan: Plan, matrix: Matrix) -> Iterator[Round]:
    """The user's own scenarios, on each engine that `--scenarios` would run them on."""
    by_engine = defaultdict(list)
    for case in plan.cases:
        if not case.unsupported:
            by_engine[case.engine.id].append(case)

    def of(cases: list[PlannedCase]) -> Round:
        def run(lab: Lab) -> Iterator[Trial]:
            target = _target_of(cases[0], plan, matrix)
            for case in cases:
                yield (trial := lab.run(target, case.scenario))
                if not trial.evidence.facts:
                    return
                if trial.symptoms:
                    lab.close()

        return run

    return map(of, by_engine.values())


def _target_of(case: PlannedCase, plan: Plan, matrix: Matrix) -> Target:
    changes = replace(case.scenario.engine or OwnEngine(), setup=None)
    setups = (row.setup for row in matrix.rows)
    base = next(s for s in setups if changed_setup(s, changes).name == case.engine.setup.name)
    return Target(replace(case.engine, setup=base), _claim(plan, case.engine), changes)


def _claim(plan: Plan, engine: EngineSpec) -> Claim:
    backend = next(each for each in plan.site.survey.backends if each.name == engine.backend)
    return next(offer.claim for offer in backend.offers if offer.setup == engine.setup.name)
