"""A twin's engines on a GPU that has too little memory for all of them, emulated."""

import contextlib
import time

from msgspec.structs import replace

from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec
from cgcheck.diagnose.trial import Trial
from cgcheck.scenarios.scenario import Scenario, Share, short_form
from cgcheck.session.machine import Machine
from cgcheck.session.workers import Workers
from tests.engines import SETUPS

SMALL = replace(SETUPS["llama"], limits=Limits(4, 64, 64, 256, (4,)))
ENGINE = EngineSpec("TRITON_ATTN", SMALL, "NONE")
SCENARIOS = [short_form(None, [batch]) for batch in ("q1s3", "q1s13", "q1s4")]


@contextlib.contextmanager
def two_workers(launcher, fault):
    folder, choice = launcher
    choice.write_text(fault)
    with contextlib.closing(Workers(Machine(folder, (), 120), 2)) as workers:
        yield workers


def verdicts(trial):
    return [outcome.case.verdict for outcome in trial.outcomes]


def test_an_engine_that_finds_the_gpu_full_goes_on_once_its_neighbour_has_ended(launcher):
    (neighbour := launcher[1].with_name("neighbour")).touch()
    with two_workers(launcher, "out-of-memory-beside-a-neighbour") as workers:
        with workers.session():
            (future,) = (trial := Trial().start(workers, [(ENGINE, SCENARIOS)], 1)).futures
            while not (workers.waiting_for_memory or future.done()):
                time.sleep(0.05)
            assert verdicts(trial) == ["pass"]
            neighbour.unlink()
        future.result()
    assert verdicts(trial) == ["pass"] * 3 and trial.passed and not workers.waiting_for_memory


def test_an_engine_that_lacks_memory_even_alone_gives_no_pass(launcher):
    with two_workers(launcher, "out-of-memory-on-one-batch") as workers:
        (future,) = (trial := Trial().start(workers, [(ENGINE, SCENARIOS)], 1)).futures
        future.result()
    assert verdicts(trial) == ["pass", "error", "pass"] and not trial.passed


def test_a_share_that_would_split_a_block_is_left_out(launcher):
    steps = short_form(None, ["q1s30_q2s10"]).steps
    with two_workers(launcher, "") as workers:
        scenarios = [SCENARIOS[0], Scenario("half a block", steps, shares=(Share(1, 0, 8),))]
        (future,) = (trial := Trial().start(workers, [(ENGINE, scenarios)], 1)).futures
        future.result()
    assert (verdicts(trial), trial.planned) == (["pass"], 1)
