"""The engines that a slot keeps for the proofs of known bugs."""

import contextlib
import os

import pytest

from cgcheck.process.engine_slot import EngineSlot
from cgcheck.process.gpu_room import GpuRoom
from cgcheck.process.launcher import launch
from tests.process.test_mps import SPEC, named
from tests.processes import CHECKOUT


@pytest.fixture
def history(monkeypatch):
    """Runs a scenario with a patch, and gives all that this engine has run."""
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(launch("tests.process.crashing", emulated=True))

        def with_room_for(engines):
            room = GpuRoom(launcher, {"0": engines}, lambda _: 1)
            slot = EngineSlot(launcher, ["0"], 60, room=room)
            stack.callback(slot.close)

            def run(name, patch=""):
                if not patch:
                    return slot.run(SPEC, named(name)).loaded[1:]
                return slot.run_patched(SPEC, named(name), (("vllm/x.py", patch),)).loaded[1:]

            return run

        yield with_room_for


def test_two_sets_of_patches_take_turns_without_a_restart(history):
    run = history(engines=3)
    for name in ("a", "b"):
        found = [run(name), run(name, "first"), run(name, "both")]
    assert found == [("a", "b")] * 3
    assert run("c", "first") == ("a", "b", "c") and run("c", "third") == ("c",)
    assert run("d", "first") == ("a", "b", "c", "d") and run("d", "both") == ("d",)


def test_they_give_way_to_each_other_where_only_one_fits(history):
    run = history(engines=1)
    assert [run("a", "first"), run("b", "both"), run("c")] == [("a",), ("b",), ("c",)]
