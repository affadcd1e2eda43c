"""What cgcheck does about stops under MPS. No real server runs here, so no GPU is needed."""

import contextlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from msgspec.structs import replace

from cgcheck.core.evidence import Evidence
from cgcheck.core.spec import EngineSpec
from cgcheck.core.step import StepId
from cgcheck.planning.matrix import read_matrix
from cgcheck.process import mps, mps_keeper, mps_slot
from cgcheck.process.launcher import launch
from cgcheck.process.messages import Explain, Scrutiny
from cgcheck.process.mps_slot import MpsSlot
from cgcheck.process.variables import engine_variables
from cgcheck.scenarios.scenario import short_form
from tests.processes import CHECKOUT, until

SPEC = EngineSpec("TRITON_ATTN", read_matrix(True, "gate").entries[0].setup, "NONE")
UUID = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"


def named(name):
    return replace(short_form(None, ["q1s2"]), name=name)


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    with launch("tests.process.crashing", emulated=True) as launcher:
        monkeypatch.setattr(mps, "_KEEPER", "tests.process.crashing.serve_nobody")
        yield launcher


@pytest.fixture
def new_slot(folder):
    with contextlib.ExitStack() as stack:
        yield lambda alone=False: stack.enter_context(
            contextlib.closing(MpsSlot(folder, ["0"], 60, bool, Scrutiny(), None, UUID, alone))
        )


def run(slot, *names, spec=SPEC):
    return [slot.run(spec, named(name)) for name in names][-1]


def beside_a_fault(folder, new_slot, *names):
    """The evidence of an engine that is in the middle of a case, and of the one at fault."""
    with ThreadPoolExecutor() as pool:
        other = pool.submit(run, new_slot(), "pass", "linger")
        until((folder / "lingering").exists)
        culprit = run(new_slot(), *names)
        return other.result(), culprit


def test_a_fault_costs_one_case_even_if_it_needs_an_earlier_one(folder, new_slot):
    idle = new_slot()
    assert run(idle, "pass").loaded == ("under mps", "pass")
    other, culprit = beside_a_fault(folder, new_slot, "arm", "fault after arm")
    assert culprit.failure.kind == "crash" and "status 7" in culprit.failure.cause
    assert (other.failure, other.loaded) == (None, ("without", "pass", "linger"))
    assert run(idle, "arm").loaded == ("without", "pass", "arm")
    assert run(idle, "pass", spec=replace(SPEC, graphs="FULL")).loaded == ("under mps", "pass")


def test_a_fault_that_no_engine_repeats_is_one_error_and_never_a_pass(folder, new_slot):
    failures = [each.failure for each in beside_a_fault(folder, new_slot, "fault under mps")]
    [failure] = filter(None, failures)
    assert failure.kind == "error" and "--no-mps" in failure.cause


@pytest.mark.parametrize(("name", "kind"), [("raise", "crash"), ("raise under mps", "error")])
def test_an_exception_that_leaves_the_gpu_alone_disturbs_no_other_engine(new_slot, name, kind):
    run(other := new_slot(), "pass")
    assert run(new_slot(), name).failure.kind == kind
    assert run(other, "arm").loaded == ("under mps", "pass", "arm")


def test_the_search_for_a_cause_leaves_mps(folder, new_slot):
    run(slot := new_slot(), "arm", "pass")
    slot.explain(Explain(named("pass"), StepId(0, 1), 0, False), Evidence())
    assert [file.name for file in folder.glob("explained-*")] == ["explained-without-mps"]
    assert run(slot, "pass").loaded == ("without", "arm", "pass", "pass")


def test_one_process_by_itself_starts_no_server(folder, new_slot):
    assert run(new_slot(alone=True), "pass").loaded == ("without", "pass")
    assert not list(folder.glob("mps-*"))


@pytest.fixture
def control(tmp_path, monkeypatch):
    """A program of that name, which says where it is, and ignores SIGTERM."""
    program = tmp_path / mps_keeper.CONTROL
    lines = f"trap '' TERM; echo $$ > {tmp_path}/pid; touch ${mps_keeper.PIPES}/control; sleep 60"
    program.write_text(f"#!/bin/sh\n{lines}\n")
    program.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda: psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_server_that_serves_no_client_is_ended_and_not_tried_again(tmp_path, control):
    assert mps.server_for(tmp_path, "GPU-that-is-not-there") is None
    assert not control()
    (tmp_path / "pid").unlink()
    assert mps.server_for(tmp_path, "GPU-that-is-not-there") is None
    assert not (tmp_path / "pid").exists()


def test_the_server_ends_with_the_folder_of_its_run(tmp_path, control):
    (folder := tmp_path / "server").mkdir()
    code = (
        "from cgcheck.process import mps_keeper as k; k._FIRST_CLIENT = ''; "
        f"k.main({str(folder)!r}, {UUID!r})"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=30)
    assert mps.Server(folder).serves and control()
    shutil.rmtree(folder)
    until(lambda: not control())


def test_no_engine_can_find_the_machine_s_own_server(control, monkeypatch, tmp_path):
    monkeypatch.setenv(mps_keeper.PIPES, str(tmp_path))
    assert mps.is_available()
    with pytest.raises(FileNotFoundError):
        os.mkdir(engine_variables()[mps_keeper.PIPES])


def test_a_hang_that_only_mps_has_costs_no_case_and_no_long_wait(new_slot, monkeypatch):
    monkeypatch.setattr(mps_slot, "_SECONDS_TO_A_DEADLOCK", 0.5)
    evidence = run(slot := new_slot(), "pass", "linger")
    assert "Starting again without MPS (running: no progress for 0.5 s)" in slot.new_log_text()
    assert (evidence.failure, evidence.loaded) == (None, ("without", "pass", "linger"))


def test_ranks_have_a_server_to_themselves_for_as_long_as_they_live(folder, new_slot):
    """Beside other engines' kernels, those of NCCL have deadlocked a whole gate."""
    two = replace(SPEC, setup=replace(SPEC.setup, options={"tensor_parallel_size": 2}))
    run(new_slot(), "pass")
    ranks = new_slot()
    assert run(ranks, "pass", spec=two).loaded == ("under mps", "pass") * 2
    assert len(list(folder.glob(f"*/{mps_keeper.SERVING}"))) == 2
    ranks.close()
    assert len(list(folder.glob(f"*/{mps_keeper.SERVING}"))) == 1
