import contextlib
import subprocess

import pytest
from msgspec.structs import replace

from cgcheck.core.spec import EngineSpec
from cgcheck.planning.matrix import read_matrix
from cgcheck.process.gpu_room import GpuRoom
from cgcheck.process.group import Cancelled

SETUP = read_matrix(True, "gate").entries[0].setup


@pytest.fixture
def claim(tmp_path):
    """Each GPU has 10 bytes free. A claim that would have to wait is cancelled."""

    def call(size, gpus=("0",), ranks=1):
        spec = EngineSpec("ANY", replace(SETUP, options={"tensor_parallel_size": ranks}), "NONE")
        room = GpuRoom(tmp_path, {"0": 10, "1": 10}, lambda _: size)
        return room.claim(spec, gpus, lambda: True)

    return call


def fits(claim):
    with contextlib.suppress(Cancelled), claim:
        return True
    return False


def test_an_engine_waits_until_another_has_left_it_room(claim):
    with claim(6):
        assert fits(claim(4)) and fits(claim(5, ["1"]))
        assert not fits(claim(5))
    assert fits(claim(5))


def test_each_rank_counts_on_its_own_gpu(claim):
    with claim(3):
        assert fits(claim(4, ["0", "1"], ranks=2))
        assert not fits(claim(4, ranks=2))


def test_an_engine_that_is_too_large_runs_by_itself(claim):
    with claim(11):
        assert not fits(claim(1))


def test_the_claim_of_a_worker_that_has_died_is_void(claim, tmp_path):
    with subprocess.Popen(["true"]) as worker:
        (tmp_path / "claims").mkdir()
    (tmp_path / "claims" / f"{worker.pid} 0 9 x").touch()
    assert fits(claim(5))
