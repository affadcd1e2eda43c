from collections import Counter

import pynvml
import pytest
from msgspec.structs import replace

from harness.core.errors import BadInput, BrokenRun
from harness.core.survey import AcceptedSetup, Backend, Environment, Survey
from harness.planning import machine
from harness.planning.assignment import assign_scenarios
from harness.planning.cases import backend_names, cross, select
from harness.planning.host import Host
from harness.planning.machine import GIB, Gpu
from harness.planning.matrix import MatrixEntry, read_matrix
from harness.planning.options import RunOptions
from harness.planning.plan import make_plan
from harness.planning.selection import Selection, Shard
from harness.results.blank import blank_run
from harness.scenarios.scenario import short_form
from tests.samples import engine

SURVEY = Survey(
    Environment("a GPU", "0.35.0"),
    (
        Backend("EVERYTHING", (AcceptedSetup("llama", "ALWAYS", True),)),
        Backend("DECODES", (AcceptedSetup("llama", "UNIFORM_BATCH", True),)),
        Backend("RARE", (AcceptedSetup("llama", "ALWAYS", False),), "vLLM does not pick it"),
        Backend("ELSEWHERE", reason="compute capability not supported"),
    ),
)
ROWS = assign_scenarios(
    [MatrixEntry(engine().setup, ("NONE", "PIECEWISE", "FULL_AND_PIECEWISE", "FULL"))],
    [short_form(None, [batch]) for batch in ("q1s4", "3q1s9", "q1s3_q7", "q1s8_q1", "q3")],
)
CASES = cross(ROWS, SURVEY, ())


def test_a_batch_kind_that_a_backend_does_not_claim_is_listed_as_unsupported():
    left_out = [case for case in CASES if case.unsupported]
    assert {case.engine.id for case in left_out} == {"DECODES/llama/FULL"}
    assert {case.scenario.steps[-1].kind for case in left_out} == {"mixed", "prefill"}


def test_a_backend_that_vllm_would_not_pick_runs_only_when_named():
    assert "RARE" not in {case.engine.backend for case in CASES}
    assert "RARE" in {case.engine.backend for case in cross(ROWS, SURVEY, ["RARE"])}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("decods", "Did you mean DECODES.*EVERYTHING"), ("elsewhere", "capability.*can: EVERYTHING")],
)
def test_a_backend_that_cannot_run_is_refused_with_those_that_can(name, cause):
    with pytest.raises(BadInput, match=cause):
        backend_names([name], SURVEY)


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        (Selection(modes=("eager",), engines=("FULL",)), "no case matches"),
        (Selection(engines=("lama",)), "unknown engine"),
        (Selection(("DECODES",), ("full",), only=("q1s3_q7",)), "no selected case can run"),
        (Selection(modes=("eager",), shard=Shard(0, 3)), "only 2 engines"),
    ],
)
def test_a_selection_that_would_run_nothing_is_refused(selection, cause):
    with pytest.raises(BadInput, match=cause):
        select(CASES, selection)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_shards_split_all_cases_by_engine_and_evenly(count):
    shards = [select(CASES, Selection(shard=Shard(n, count)))[0] for n in range(count)]
    assert Counter(c.id for shard in shards for c in shard) == Counter(c.id for c in CASES)
    engines = [{case.engine.id for case in shard if not case.unsupported} for shard in shards]
    assert sum(map(len, engines)) == len(set().union(*engines))
    assert max(map(len, engines)) - min(map(len, engines)) <= 1


def gpu(name, free):
    return Gpu(name, "a GPU", free * GIB, "")


def test_workers_spread_over_the_gpus_that_have_room():
    assert machine.gpu_slots((gpu("0", 13), gpu("1", 1), gpu("2", 9))) == ["0", "2", "0", "2", "0"]


def test_a_gpu_with_room_gets_more_workers_than_cores_and_emulation_does_not(monkeypatch):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda pid: range(16))
    monkeypatch.setattr(machine, "_free_host_bytes", lambda: 128 * GIB)
    monkeypatch.setattr(machine, "_read", lambda path: "")
    counts = [machine.engines_that_fit(gpus) for gpus in ((gpu("0", 139),), (gpu("0", 15),), ())]
    assert counts == [20, 3, 16]


def test_a_nearly_full_gpu_gets_one_worker():
    assert machine.engines_that_fit((gpu("0", 3),)) == 1


@pytest.fixture
def no_driver(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", fail)


def test_a_gpu_with_a_broken_driver_is_an_error_and_no_reason_to_emulate(no_driver, monkeypatch):
    monkeypatch.setattr(machine, "_sign_of_a_gpu", lambda: "/dev/nvidia0")
    with pytest.raises(BrokenRun, match=r"present but unusable.*version mismatch"):
        machine.visible_gpus()


def test_a_machine_without_a_gpu_has_none(no_driver, monkeypatch):
    monkeypatch.setattr(machine, "_sign_of_a_gpu", lambda: None)
    assert machine.visible_gpus() == ()


def test_a_setup_that_vllm_cannot_configure_leaves_the_run_incomplete():
    survey = replace(SURVEY, refusals={"drafts": "no such method"})
    request = RunOptions(Selection(), (), (), False, True, False, 120)
    plan = make_plan(request, Host("", (), survey))
    assert (
        plan.cases and "drafts cannot be configured: no such method" in blank_run(plan).incomplete
    )


def test_nightly_has_every_engine_of_the_gate_and_more():
    gate, nightly = (
        {
            (row.setup.name, graphs)
            for row in read_matrix(False, profile).entries
            for graphs in row.graphs
        }
        for profile in ("gate", "nightly")
    )
    assert gate < nightly
