import os
import signal
import sys

import psutil
import pytest

from cgcheck.core.errors import BadInput
from cgcheck.results.run import read_run
from tests.processes import CGCHECK, call, environment, finish, marked, start, until

# The second case never ends, so the run is certain to be in the middle of it.
RUN = [*CGCHECK, "run", "-n", "1", "--mode", "eager", "--batch", "q1s4", "--batch", "q1s13"]


def has_a_case(folder):
    try:
        return bool(read_run(folder).cases)
    except BadInput:
        return False


def kill_the_worker(process):
    children = psutil.Process(process.pid).children()
    (worker,) = [child for child in children if os.getsid(child.pid) == process.pid]
    worker.kill()


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda process: os.killpg(process.pid, signal.SIGINT), 2),
        (lambda process: process.terminate(), 2),
        (kill_the_worker, 3),
        (lambda process: os.killpg(process.pid, signal.SIGKILL), -signal.SIGKILL),
    ],
    ids=["ctrl-c", "sigterm", "killed worker", "sigkill"],
)
def test_a_stopped_run_keeps_its_cases_leaves_no_engine_and_fails_the_gate(
    tmp_path, cgcheck, stop, status
):
    env = environment("endless-wait-on-one-batch", cold=True)
    results = tmp_path / "results/latest"
    process = start([*RUN, "--max-worker-restart=0"], tmp_path, env)
    try:
        until(lambda: has_a_case(results))
        stop(process)
    finally:
        outcome = finish(process)
    assert outcome[0] == status, outcome[1]
    until(lambda: not marked(env))
    run = read_run(results)
    assert run.incomplete and [case.verdict for case in run.cases] == ["pass"]
    assert cgcheck("report", results, results)[0] == 3


def test_a_ctrl_c_during_the_fork_of_a_child_is_not_lost_and_ends_the_child(tmp_path):
    script = """
import os, signal
from cgcheck.process.trees import guarded
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
with guarded(["sleep", "600"]):
    pass
"""
    variables = environment(cold=True)
    status, output = call([sys.executable, "-c", script], tmp_path, variables)
    assert status == -signal.SIGINT and not marked(variables), output
