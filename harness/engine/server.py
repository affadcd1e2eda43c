"""The launcher's process: imports vLLM once, then forks a watched process for each connection."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness.engine.assumptions import unmet
from harness.engine.launcher import ready_path
from harness.engine.messages import Exited, Job, SurveyTask
from harness.spec import EngineSpec

_PR_SET_PDEATHSIG = 1
_SECONDS_FOR_A_TRIAL = 120


def main() -> None:
    device, folder, listener_fd, notices = sys.argv[1:5]
    emulated = device == "emulated"
    gc.disable()  # The import makes a million objects and little garbage.
    with _hidden("sklearn"):  # Transformers would import it, pandas and more, for nothing.
        if emulated:
            importlib.import_module("harness.engine.emulation.patches").install()
        gaps = unmet()
    if gaps:
        sys.exit(
            f"vLLM {metadata.version('vllm')} lacks what cgcheck relies on:\n  " + "\n  ".join(gaps)
        )
    from harness.engine import child

    # Most models bring this in. Their own modules are left to the engines: some start CUDA.
    with contextlib.suppress(ImportError):
        importlib.import_module("openai")
    # vLLM collects garbage many times as it starts, and would walk all that is imported each time.
    gc.freeze()
    gc.enable()
    listener = socket.socket(fileno=int(listener_fd))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    ready_path(Path(folder)).touch()
    # Standard input closes when the run ends, however it ends.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with Connection(listener.accept()[0].detach()) as connection:
            try:
                job: Job = connection.recv()
            except (EOFError, OSError):
                continue
            arguments = (job, connection.fileno(), int(notices), emulated)
            forked = (
                emulated or not isinstance(job.task, EngineSpec) or _cuda_survives_a_fork(job.gpu)
            )
            run = functools.partial(child.serve if forked else _serve_afresh, *arguments)
            _fork(functools.partial(_watch, listener, connection.fileno(), run))
        if isinstance(job.task, SurveyTask) and not (emulated or job.task.ask_all):
            _prepare_for_engines(job.gpu)
    listener.close()
    with contextlib.suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this waits for all of them.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


@contextlib.contextmanager
def _hidden(package: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    modules.setdefault(package, None)
    try:
        yield
    finally:
        if modules[package] is None:
            del modules[package]


def _prepare_for_engines(gpu: str | None) -> None:
    """Runs beside the survey. Each engine would hash Triton and PyTorch, for most of a second."""
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()
        importlib.import_module("torch._inductor.codecache").torch_key()
    _cuda_survives_a_fork(gpu)


@functools.cache
def _cuda_survives_a_fork(gpu: str) -> bool:
    """It does not if an import has started CUDA. Asking the driver could itself spoil a fork."""
    reading, writing = os.pipe()

    def trial() -> None:
        signal.alarm(_SECONDS_FOR_A_TRIAL)
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        importlib.import_module("torch").zeros(1, device="cuda").item()
        os.write(writing, b"yes")

    _fork(trial)
    os.close(writing)
    with open(reading, "rb", buffering=0) as answer:
        survives = bool(answer.read(1))
    print(f"Engines on GPU {gpu} are {'forked' if survives else 'started afresh'}")
    return survives


def _serve_afresh(job: Job, descriptor: int, notices: int, emulated: bool) -> None:
    os.set_inheritable(descriptor, True)
    code = (
        f"import pickle, sys; sys.path[:] = {sys.path!r}; from harness.engine.child import serve; "
        f"serve(pickle.loads({pickle.dumps(job)!r}), {descriptor}, {notices}, {emulated})"
    )
    os.execv(sys.executable, [sys.executable, "-P", "-c", code])


def _fork(work: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
    except SystemExit as stop:
        os._exit(stop.code if isinstance(stop.code, int) else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _watch(listener: socket.socket, descriptor: int, run_engine: Callable[[], None]) -> None:
    """Reports how the engine ends, and kills it and its compilers once nobody listens.

    This takes a process of its own, because a hung engine notices nothing.
    """
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def engine() -> None:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        run_engine()

    pid = _fork(engine)
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLRDHUP)
    hang_up.register(sys.stdin, select.POLLHUP)
    while not hang_up.poll(50):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        Connection(descriptor).send(Exited(code))
