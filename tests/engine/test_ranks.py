"""Engines of two emulated ranks, which talk through Gloo."""

import ipaddress

import psutil
import pytest

from cgcheck.results.engine_records import engine_record
from cgcheck.results.pointers import pointer_lines
from tests.engines import SETUPS, kinds
from tests.faults.planted_faults.catalogue import EXPECTED

GRAPHS = "FULL_AND_PIECEWISE"
ALL_CHECKS = {"backend", "mode", "addresses", "writes", "poison", "bits", "eager"}


def found(case, kind):
    return next(finding for finding in case.findings if finding.kind == kind)


def engine_processes(launcher):
    """The launcher's grandchildren."""
    everyone = psutil.Process().children(recursive=True)
    own = [p for p in everyone if p.status() != "zombie" and str(launcher[0]) in str(p.cmdline())]
    return [process for process in own if process.parent().parent() in own]


def test_emulated_collectives_can_be_compiled(start):
    run = start("", "PIECEWISE", setup="tp2", compiler="eager", sizes=(4,), length=32)
    assert run("q3").verdict == "pass"


def test_every_check_runs_on_both_tensor_parallel_ranks_which_talk_on_loopback(start, launcher):
    run = start("", GRAPHS, setup="tp2")
    case = run("q1s6_q2,idle,q1s3_q1s10_q1s7")
    assert (case.verdict, set(case.checks)) == ("pass", {*ALL_CHECKS, "reference"})
    assert [step.id.rank for step in run.evidence.steps] == [0, 1] * 4
    assert all(step.inspection.bits_compared for step in run.evidence.steps[-2:])
    assert b'"rank":1' in pointer_lines(case.id, run.evidence)
    assert engine_record(case.engine, run.evidence).ranks == 2
    sockets = [s for rank in engine_processes(launcher) for s in rank.net_connections()]
    assert sockets and all(ipaddress.ip_address(s.laddr.ip).is_loopback for s in sockets)


def test_data_parallel_ranks_agree_on_a_mode_and_an_idle_one_joins_the_reruns(start):
    run = start("", GRAPHS, setup="dp2")
    case = run("q1s5_q1s9_q1s3|idle,q1s6|q3,q1s7|q9s12,idle|q1s13")
    assert (case.verdict, set(case.checks)) == ("pass", {*ALL_CHECKS, "reference"})
    ran = [(s.dispatched, s.padded_tokens) for s in run.evidence.steps if not s.id.context]
    pairs = (
        [("full", 4)] * 2,
        [("piecewise", 4)] * 2,
        [("eager", 1), ("eager", 9)],
        [("full", 2)] * 2,
    )
    assert ran == [each for pair in pairs for each in pair]
    assert run("preempted and resumed").verdict == "pass"


def test_a_drafter_and_the_solo_truth_keep_in_step_with_an_idle_rank(start):
    run = start("", GRAPHS, setup="dp2-eagle", sizes=(4, 16), no_reference="it is a test")
    case = run("drafts beside an idle rank")
    assert (case.verdict, set(case.checks)) == ("pass", {*ALL_CHECKS, "solo"})


def test_ranks_that_each_have_some_experts_are_together_the_one_rank_model(start):
    options = SETUPS["dp2"].options | {"enable_expert_parallel": True}
    assert start("", "NONE", setup="dp2", options=options)("q4|q2").verdict == "pass"


def test_vllm_s_own_schedulers_keep_in_step(start):
    run = start("", GRAPHS, setup="dp2-served")
    assert run("q1s5_q1s9|idle,q1s6|q3,q1s7|q1s4").verdict == "pass"
    assert any(not step.step.queries for step in run.evidence.steps)


@pytest.mark.parametrize(
    ("fault", "scenario"),
    [
        ("second-rank-clones-seq-lens", "decode 3"),
        ("second-rank-s-graph-reads-an-old-scale", "decode 3"),
        ("second-rank-reads-one-key-too-many", "decode 3"),
        ("idle-rank-writes-the-cache", "a rank sits out and comes back"),
    ],
)
def test_a_fault_of_one_rank_is_laid_at_its_door(start, fault, scenario):
    expected = EXPECTED[fault]
    case = start(fault, "FULL_DECODE_ONLY", setup=expected.engine.split("/")[0], sizes=(4,))(
        scenario
    )
    finding = found(case, expected.kind)
    assert (case.verdict, finding.ranks) == ("fail", (1,)) and "rank 1" in finding.step


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("second-rank-dies-on-one-batch", "crash"), ("second-rank-hangs-on-one-batch", "hang")],
)
def test_a_rank_that_stops_is_named_costs_one_case_and_takes_the_other_along(
    start, launcher, fault, kind
):
    run = start(fault, "NONE", setup="tp2", patience=20)
    case = run("q1s13")
    assert (kinds(case), case.findings[0].ranks) == ([kind], (1,))
    assert case.findings[0].step.endswith("on rank 1") and not engine_processes(launcher)
    assert run("q1s4").verdict == "pass"
