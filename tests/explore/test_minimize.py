"""Shrinking and confirming, against rules. test_exploration.py has real engines and faults."""

import itertools
import operator
import threading
from random import Random

import pytest

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.evidence import EngineFailure, Evidence
from cgcheck.core.spec import EngineSpec
from cgcheck.explore.generate import generate
from cgcheck.explore.investigate import Investigation
from cgcheck.explore.minimize import size_of, smaller_scenarios
from cgcheck.explore.search import Search
from cgcheck.explore.trials import Symptom, Trial, TrialRunner
from cgcheck.explore.variant import Variant
from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.scenario import short_form
from tests.samples import case

SETUPS = {row.setup.name: row.setup for row in read_matrix(emulated=False).entries}
SYMPTOM = Symptom("ANY", "stray-write", "")


def target(setup="llama", graphs="FULL", **changes):
    return Variant(EngineSpec("ANY", SETUPS[setup], graphs), "ALWAYS", EngineChanges(**changes))


def batches(text):
    return short_form(None, text.split(","))


def pairs(scenario):
    return itertools.pairwise(scenario.steps)


def queries(scenario):
    return [query for step in scenario.steps for query in step.queries]


def idle_after_a_preemption(scenario):
    return any(one.preempted and not other.queries for one, other in pairs(scenario))


def a_stranger_continues(scenario):
    return any(
        old.end == new.start and old.request != new.request
        for one, other in pairs(scenario)
        if one.kind == other.kind == "decode"
        for old, new in zip(one.queries, other.queries, strict=False)
    )


def narrower_beyond_a_long_context(scenario):
    return any(
        len(one.queries) > len(other.queries) > 1 and max(q.start for q in other.queries) >= 300
        for one, other in pairs(scenario)
    )


def rejected_drafts_open_a_block(scenario):
    return any(q.rejected and (q.kept - 1) // 16 != (q.end - 1) // 16 for q in queries(scenario))


def exactly_64_tokens(scenario):
    return any(step.tokens == 64 and step.kind == "mixed" for step in scenario.steps)


def a_sharer_is_preempted(scenario):
    sharers = {share.request for share in scenario.shares}
    return any(sharers & set(step.preempted) for step in scenario.steps)


@pytest.mark.parametrize(
    ("rule", "engine", "most"),
    [
        (idle_after_a_preemption, target(graphs="FULL_AND_PIECEWISE"), (4, 2, 8)),
        (a_stranger_continues, target(), (2, 2, 5)),
        (narrower_beyond_a_long_context, target(), (2, 4, 310)),
        (rejected_drafts_open_a_block, target("drafts", "FULL_AND_PIECEWISE"), (1, 1, 20)),
        (exactly_64_tokens, target(), (1, 2, 66)),
        (a_sharer_is_preempted, target("drafts", "FULL_AND_PIECEWISE"), (3, 3, 50)),
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_a_generated_failure_shrinks_to_what_its_rule_needs(rule, engine, most, seed):
    rng = Random(seed)
    found = next(s for s in (generate(rng, engine, [16], 16) for _ in range(2000)) if rule(s))
    chain = [found, *smaller_scenarios(engine, found, rule)]
    assert all(rule(each) and engine.takes(each) for each in chain)
    assert all(map(operator.le, size_of(chain[-1]), most)), chain[-1].steps


class RuleRunner(TrialRunner):
    """Its rule sees the engine and all that it has run."""

    def __init__(self, rule, crashes=False):
        self._rule, self._crashes, self._history, self._on = rule, crashes, (), None
        self.starts = 0

    def run(self, target, scenario):
        history = (*(self._history if target == self._on else ()), scenario)
        self.starts += len(history) == 1
        fails = self._rule(target, history)
        failure = EngineFailure("crash", "", "") if fails and self._crashes else None
        self._history, self._on = () if failure else history, target
        return Trial(target, history, Evidence(failure=failure), case(), (SYMPTOM,) * fails, False)

    def has_just_run(self, trial):
        return self._history is trial.history

    def close(self):
        self._history = ()


def investigated(runner, engine, *texts):
    kept = []
    sighting = runner.run_afresh(engine, list(map(batches, texts)))
    assert sighting.symptoms
    investigation = Investigation(runner, sighting, SYMPTOM, kept.append)
    if investigation.confirm():
        investigation.shrink()
    assert all(runner.run_afresh(trial.variant, trial.history).symptoms for trial in kept)
    return kept[-1] if kept else None


def has(scenario, tokens):
    return any(query.count >= tokens for query in queries(scenario))


LARGE = "q1s40_q1s9_q70,idle,q1s41_q300_q5s75,q1s42_q1s301"


@pytest.mark.parametrize("crashes", [False, True])
def test_a_fault_of_one_scenario_is_shrunk_and_its_engine_loses_its_changes(crashes):
    runner = RuleRunner(lambda _, history: has(history[-1], 100), crashes)
    best = investigated(runner, target(max_num_seqs=7, capture_sizes=(3, 200)), "q2", LARGE)
    assert ([each.text for each in best.history], best.variant.changes) == (
        ["q100"],
        EngineChanges(),
    )
    assert runner.starts < (30 if crashes else 12)


def test_a_fault_that_spoils_the_engine_for_good_is_not_shrunk_to_nothing():
    runner = RuleRunner(lambda _, history: any(has(scenario, 100) for scenario in history))
    assert investigated(runner, target(), LARGE).scenario.text == "q100"


def test_a_fault_that_strikes_an_engine_once_is_still_shrunk():
    runner = RuleRunner(
        lambda _, past: has(past[-1], 100) and not any(has(s, 100) for s in past[:-1])
    )
    assert investigated(runner, target(), LARGE).scenario.text == "q100"


def test_a_fault_that_needs_an_earlier_scenario_becomes_one_scenario():
    def idle_after_a_long_prompt(_, history):
        steps = [step for scenario in history for step in scenario.steps]
        long = next((n for n, step in enumerate(steps) if step.tokens >= 100), len(steps))
        return any(
            not step.queries for step in steps[max(long, len(steps) - len(history[-1].steps)) :]
        )

    best = investigated(
        RuleRunner(idle_after_a_long_prompt), target(), "q200", "q3", "q4", "idle,q5"
    )
    assert [each.text for each in best.history] == ["q100,idle,q1s101"]


def test_a_fault_that_no_one_scenario_shows_keeps_those_before_it():
    runner = RuleRunner(lambda _, history: len(history) > 1 and has(history[-2], 100))
    best = investigated(runner, target(), "q1", "q2", "q200", "q3")
    assert [each.text for each in best.history] == ["q200", "q3"]


def test_a_failure_that_never_comes_back_is_not_confirmed():
    once = iter([True])
    assert investigated(RuleRunner(lambda *_: next(once, False)), target(), "q5") is None


def test_a_limit_that_the_fault_needs_stays_and_gets_smaller_with_the_scenario():
    def in_a_partial_block(engine, history):
        length = engine.spec.setup.limits.max_model_len
        return any(query.end > length - length % 16 for query in queries(history[-1]))

    engine = target(max_model_len=1003, max_num_seqs=5)
    best = investigated(RuleRunner(in_a_partial_block), engine, "q1s1000_q7")
    assert (best.variant.changes, best.scenario.text) == (EngineChanges(max_model_len=27), "q1s17")


class Notes:
    """In place of a bug report's files."""

    def __init__(self, symptom):
        self.symptom, self.round, self.merged = symptom, float("inf"), 0

    def sighted(self, number, trial):
        if number < self.round:
            self.round, self.trial = number, trial

    def confirmed(self, trial):
        self.first = vars(self).get("first", trial.scenario.text)

    def absorb(self, other):
        self.merged += 1

    def conclude(self, state):
        self.state = state


def test_the_earliest_round_s_sighting_is_shrunk_even_if_a_later_one_came_first():
    later_one_is_over = threading.Event()

    def slow(runner):
        assert later_one_is_over.wait(60)
        yield runner.run(target(), batches("q7"))

    def quick(runner):
        trial = runner.run(target(), batches("q9"))
        yield trial
        yield trial._replace(symptoms=(SYMPTOM._replace(detail="another tensor"), SYMPTOM))
        later_one_is_over.set()

    search = Search([slow, quick], Notes)
    workers = [
        threading.Thread(target=search.work, args=[lambda *_: RuleRunner(lambda *_: True)])
        for _ in range(2)
    ]
    for method in ("start", "join"):
        for worker in workers:
            getattr(worker, method)()
    (notes,) = search.reports
    assert (notes.first, notes.state, notes.merged, search.finished_rounds) == (
        "q7",
        "shrunk",
        1,
        2,
    )


def test_a_timed_search_ends_early_if_no_engine_ever_starts():
    def dead_on_arrival(runner):
        yield runner.run(target(), batches("q1"))

    search = Search(itertools.repeat(dead_on_arrival), Notes, seconds=3600)
    search.work(lambda *_: RuleRunner(lambda *_: False))
    assert (search.finished_rounds, search.coverage.steps) == (32, 0)
