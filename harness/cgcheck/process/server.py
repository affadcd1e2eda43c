"""The launcher's process: imports once, then forks a watched child for each connection."""

import contextlib
import ctypes
import faulthandler
import functools
import importlib
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

from cgcheck.core.secrets import adopt_secrets, masked, secret_variables
from cgcheck.core.survey import SurveyTask
from cgcheck.process.channel import Channel
from cgcheck.process.kept_import import KeptImport
from cgcheck.process.launcher import READY
from cgcheck.process.messages import STACK_SIGNAL, EngineTask, Exited, Job, Scrutiny, Started
from cgcheck.process.mps_keeper import PIPES
from cgcheck.process.overlay import install_overlay

_PR_SET_PDEATHSIG = 1
_SECONDS_FOR_A_TRIAL = 120


def main(
    entry: str, emulated: bool, folder: str, listener_fd: int, notices: int, keyboard: int
) -> None:
    """The module `entry` has `preload(emulated)`, `prepare_forks()` and `serve(job, channel)`."""
    kept, preload = KeptImport((entry, emulated)), functools.partial(_preloaded, entry, emulated)
    folder, (listener_fd, notices, keyboard) = kept.run(
        preload, folder, (listener_fd, notices, keyboard)
    )
    program = sys.modules[entry]
    listener = socket.socket(fileno=listener_fd)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    Path(folder, READY).touch()
    verdicts: list[bool] = []

    def forks(gpu: str | None) -> bool:
        """One trial holds for all GPUs."""
        verdicts[:] = verdicts or [_cuda_survives_a_fork(gpu or "")]
        if not verdicts[0]:  # The import has started CUDA, and a template would hold the GPU.
            kept.discard()
        return verdicts[0]

    # Standard input closes when the run ends, however it ends.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with Connection(listener.accept()[0].detach()) as connection:
            try:
                job, secrets = connection.recv()
            except (EOFError, OSError):
                continue
            adopt_secrets(secrets)
            arguments = (entry, job, connection.fileno(), notices, keyboard)
            forked = emulated or not isinstance(job.task, EngineTask) or forks(job.gpu)
            forked &= sys.modules.keys().isdisjoint(job.overlay)
            run = functools.partial(serve if forked else _serve_afresh, *arguments)
            _fork(functools.partial(_watch, listener, connection.fileno(), run))
        if isinstance(job.task, SurveyTask) and not (emulated or job.task.ask_all):
            # Engines will follow, and this runs beside the survey.
            if not job.task.narrow:
                program.prepare_forks()
            forks(job.gpu)
    listener.close()
    with contextlib.suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this waits for all of them.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def serve(entry: str, job: Job, descriptor: int, notices: int, keyboard: int) -> None:
    """The main function of a child. Without a keyboard, a debugger ends at once."""
    scrutiny = job.task.scrutiny if isinstance(job.task, EngineTask) else Scrutiny()
    log = os.open(job.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    on_the_terminal = scrutiny.debug and not job.rank.number
    os.dup2(keyboard if on_the_terminal else os.open(os.devnull, os.O_RDONLY), 0)
    for output in (1, 2):
        os.dup2(notices if on_the_terminal else log, output)
    if on_the_terminal:  # The host masks logs as it reads them, and it never sees this output.
        _mask_prints()
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    if job.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = job.gpu
    if job.mps:
        os.environ[PIPES] = str(job.mps)
    name = job.task.spec.id if isinstance(job.task, EngineTask) else "cgcheck"
    channel = Channel(Connection(descriptor), notices, name, job.rank, scrutiny.progress)
    channel.send(Started(os.getpid()))
    install_overlay(job.overlay)
    program = sys.modules.get(entry) or _preloaded(entry, emulated=job.gpu is None)
    program.serve(job, channel)


def _mask_prints() -> None:
    """vLLM's logger holds on to the streams themselves, so they cannot be replaced."""
    for stream in (sys.stdout, sys.stderr):
        vars(stream)["write"] = lambda text, write=stream.write: write(masked(text))


def _preloaded(entry: str, emulated: bool) -> ModuleType:
    program = importlib.import_module(entry)
    program.preload(emulated)
    return program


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
        survives = bool(answer.read())  # Until it has ended, as an exclusive GPU takes no other.
    print(f"Engines are {'forked' if survives else 'started afresh'}")
    return survives


def _serve_afresh(entry: str, job: Job, descriptor: int, notices: int, keyboard: int) -> None:
    os.set_inheritable(descriptor, True)
    code = (
        f"import pickle, sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; "
        f"serve({entry!r}, pickle.loads({pickle.dumps(job)!r}), *{descriptor, notices, keyboard})"
    )
    os.execve(sys.executable, [sys.executable, "-P", "-c", code], os.environ | secret_variables())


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
