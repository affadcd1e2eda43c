import contextlib
import os

import pytest

from cgcheck.process import messages
from cgcheck.process.child import Stopped
from cgcheck.process.group import Group
from cgcheck.process.launcher import launch, new_log
from tests.processes import CHECKOUT


@pytest.fixture(scope="module")
def ask():
    def call(*topics, patience=60):
        ranks = [messages.Rank(number, len(topics)) for number in range(len(topics))]
        jobs = [messages.Job(None, new_log(folder), None, rank) for rank in ranks]
        with contextlib.closing(Group(jobs, patience)) as group:
            group.send(topics)
            return {n: sent for n, sent in group.receive(messages.Done) if isinstance(sent, list)}

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
        with launch("tests.process.agreeing", emulated=True) as folder:
            yield call


def test_every_rank_gets_the_values_of_all_in_their_order(ask):
    assert ask("a rerun", "a rerun", "a rerun") == {n: [0, 10, 20] for n in range(3)}


@pytest.mark.parametrize("other", ["poison", ""])
def test_ranks_that_are_out_of_step_are_an_error_and_no_hang(ask, other):
    with pytest.raises(Stopped) as stop:
        ask("a rerun", other)
    assert stop.value.failure.kind == "error"
    assert stop.value.failure.cause.endswith(f"a rerun and {other or 'nothing'}")


def test_a_rank_that_dies_while_the_others_wait_for_it_is_named(ask):
    with pytest.raises(Stopped) as stop:
        ask("a rerun", "a rerun", "exit")
    failure = stop.value.failure
    assert (failure.kind, failure.ranks, failure.during) == ("crash", (2,), "agreeing, on rank 2")


def test_a_compiler_that_keeps_the_gil_is_no_hang_and_other_silence_is(ask):
    assert ask("compile", patience=1) == {}
    with pytest.raises(Stopped) as stop:
        ask("wait", patience=1)
    assert stop.value.failure.kind == "hang" and "/a/backend.py" in stop.value.failure.log


@pytest.mark.parametrize("wait", ["load", "launch"])
def test_a_compiler_that_waits_for_a_hung_gpu_is_a_hang(ask, wait):
    """Loading a kernel waits for those that run, as for a collective that a peer never joins."""
    with pytest.raises(Stopped) as stop:
        ask("a rerun", wait, patience=1)
    assert (stop.value.failure.kind, stop.value.failure.ranks) == ("hang", (1,))
