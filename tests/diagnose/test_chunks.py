"""A hybrid model's twin fails only on prompt chunks that the line's scheduler can make."""

import contextlib
from random import Random

import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec
from cgcheck.diagnose import verdict
from cgcheck.diagnose.chunks import Chunks
from cgcheck.diagnose.trial import Trial
from cgcheck.scenarios.aligned import splits_inside_a_block, with_whole_blocks
from cgcheck.scenarios.drawing.random_script import draw_script
from cgcheck.scenarios.scenario import short_form
from cgcheck.session.machine import Machine
from cgcheck.session.workers import Workers
from tests.engines import SETUPS
from tests.seeded import given

LIMITS = Limits(4, 64, 128, 1024, (2,))
HYBRID = replace(SETUPS["lfm"], limits=LIMITS).changed({"options": {"block_size": 16}})
SPLIT = short_form(None, ["q3s8"])


@given(st.integers(0, 1 << 30), st.integers(1, 5), st.sampled_from([4, 16, 48]))
def test_whole_blocks_keep_every_step_and_every_chunk_that_has_a_context(seed, steps, block):
    drawn = draw_script(Random(seed), SETUPS["lfm-drafts"], [16], steps).scenario()
    if not drawn:
        return
    aligned = with_whole_blocks(drawn, LIMITS, block)
    assert not splits_inside_a_block(aligned, LIMITS, block)
    for old, new in zip(drawn.steps, aligned.steps[-len(drawn.steps) :], strict=True):
        shapes = [[(q.decode, q.drafts, q.start > 0) for q in each.queries] for each in (old, new)]
        assert shapes[0] == shapes[1]


def test_a_context_that_a_step_cannot_hold_is_split_at_the_end_of_a_block():
    long = short_form(None, ["q1s41_q1s41"])
    assert splits_inside_a_block(long, LIMITS, 16)
    steps = with_whole_blocks(long, LIMITS, 16).steps
    assert [step.text for step in steps] == ["q40_q16", "q24s40", "2q1s41"]


@pytest.mark.parametrize(
    ("fault", "chunks", "outcome"),
    [
        ("chunks-inside-a-block-lose-their-state", Chunks(()), ("pass", "q3s19")),
        ("chunks-inside-a-block-lose-their-state", Chunks((SPLIT,)), ("fail", "q3s8")),
        ("all-chunks-lose-their-state", Chunks(()), ("fail", "q3s19")),
    ],
)
def test_a_failure_counts_if_it_shows_in_whole_blocks_or_in_the_user_s_own_scenario(
    launcher, fault, chunks, outcome
):
    folder, choice = launcher
    choice.write_text(fault)
    engine = EngineSpec(HYBRID.recurrent, HYBRID, "NONE")
    with contextlib.closing(Workers(Machine(folder, (), 120, 0), 1)) as workers:
        trial = Trial(chunks=chunks).start(workers, [(engine, [SPLIT])], 1)
        workers.wait(trial.futures, lambda: None)
    (played,) = trial.outcomes
    assert (played.case.verdict, played.planned.scenario.steps[-1].text) == outcome
    said = " ".join(verdict.advice(trial, (), [], (), ""))
    assert ("--no-enable-prefix-caching" in said) == (outcome[0] == "pass")
