"""Asks vLLM's config about each feature on each setup, so that no round is spent on a refusal."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cgcheck.core.engine_changes import EngineChanges, changed_setup
from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.spec import Setup, least_support
from cgcheck.core.survey import Survey, SurveyTask
from cgcheck.explore.pair_record import Refusal
from cgcheck.explore.pairs import GRAPHS, Base
from cgcheck.explore.rounds import support_of
from cgcheck.explore.variant import Variant
from cgcheck.planning.host import on_these_gpus
from cgcheck.planning.machine import first_gpu
from cgcheck.planning.plan import Plan
from cgcheck.process.group import ask
from cgcheck.scenarios.script import Script

_A_MISHAP = re.compile(r"(?!Value|Validation|NotImplemented)\w+Error: ")
"""It is left to a round, which prints it."""


def survey_of(plan: Plan, setups: Sequence[Setup], backends: Sequence[str]) -> Survey:
    task = SurveyTask(tuple(setups), tuple(backends), False, False, narrow=True)
    gpus = plan.host.gpus
    return on_these_gpus(ask(Path(plan.host.launcher), task, first_gpu(gpus)), gpus, task.setups)


def why_no_case(variant: Variant) -> str:
    if variant.case_of(Script({}, [])):
        return ""
    support = least_support(variant.support, variant.base.setup.most_support)
    return f"the builders declare {support}, so the mode has no case of its own"


def refused_modes(plan: Plan, base: Base) -> Iterator[Refusal]:
    support = support_of(plan, base.engine)
    for graphs in (each for each in GRAPHS if each in base.additions):
        if why := why_no_case(Variant(base.engine, support, EngineChanges(graphs=graphs))):
            yield Refusal(base.id, (graphs,), why)


def refused_features(plan: Plan, bases: Sequence[Base]) -> set[Refusal]:
    by_setup = defaultdict(list)
    for base in bases:
        by_setup[base.engine.setup.name].append(base)
    with ThreadPoolExecutor(plan.workers) as pool:
        return set().union(
            *pool.map(lambda alike: set(_refusals_of(plan, alike)), by_setup.values())
        )


def _refusals_of(plan: Plan, bases: Sequence[Base]) -> Iterator[Refusal]:
    """The bases have one setup."""
    features = [name for name in bases[0].additions if name not in GRAPHS]
    plain = bases[0].engine.setup
    setups = {name: changed_setup(plain, EngineChanges(features=(name,))) for name in features}
    try:
        survey = survey_of(plan, [*setups.values()], [base.engine.backend for base in bases])
    except (BadInput, BrokenRun):
        return  # One feature has spoilt the answer for all, and its own round will say why.
    accepted = {(each.name, offer.setup) for each in survey.backends for offer in each.accepted}
    for name, setup in setups.items():
        why = (survey.refusals | survey.absent).get(setup.name, "")
        for base in () if _A_MISHAP.match(why) else bases:
            if why or (base.engine.backend, setup.name) not in accepted:
                yield Refusal(base.id, (name,), why or "the backend does not take it")
