"""Starts cgcheck as a user does."""

import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parent.parent
SOURCE = CHECKOUT / "harness"
CGCHECK = [sys.executable, "-m", "cgcheck"]
PYTEST = [sys.executable, "-m", "pytest"]


def environment(fault="", cold=False, **more):
    """Hides any GPU, and marks every process that the run starts.

    The run imports vLLM itself only if it is `cold` or has `more` variables.
    """
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    paths = [SOURCE, CHECKOUT, CHECKOUT / "tests/faults"]
    if not cold and set(more) <= {"TOLD"}:
        paths.append(CHECKOUT / "tests/warm_import")
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return inherited | {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "CGCHECK_KEEP_IMPORT": "0",
        "PLANTED_FAULT": fault,
        "RUN_MARK": uuid.uuid4().hex,
        **more,
    }


def start(command, folder, env=None):
    return subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=env or environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    return process.returncode, output


def call(command, folder, env=None):
    return finish(start(command, folder, env))


def marked(env):
    """The living processes of the run that was started with `env`."""
    assert "warm_import" not in env["PYTHONPATH"], "a template's forks have no mark"
    return [
        process
        for process in psutil.process_iter(["environ", "status"])
        if (process.info["environ"] or {}).get("RUN_MARK") == env["RUN_MARK"]
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def until(
    holds,
):
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)
