"""The launcher's process: imports vLLM once, then forks a watched process for each connection."""

import contextlib
import ctypes
import functools
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from harness.engine.launcher import ready_path
from harness.engine.messages import Exited

_PR_SET_PDEATHSIG = 1


def main() -> None:
    device, folder, listener_fd, notices = sys.argv[1:5]
    emulated = device == "emulated"
    if emulated:
        importlib.import_module("harness.engine.emulation.patches").install()
    from harness.engine import child

    forkable = emulated or not (_cuda_started() or os.environ.get("CGCHECK_FORK") == "0")
    listener = socket.socket(fileno=int(listener_fd))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def run_engine(descriptor: int) -> None:
        if forkable:
            child.serve(descriptor, int(notices), emulated)
        else:
            # Some import has started CUDA, which does not survive a fork.
            os.set_inheritable(descriptor, True)
            code = (
                f"import sys; sys.path[:] = {sys.path!r}; from harness.engine.child import serve; "
                f"serve({descriptor}, {notices}, False)"
            )
            os.execv(sys.executable, [sys.executable, "-c", code])

    print(f"vLLM is imported; engines are {'forked' if forkable else 'started afresh'}")
    ready_path(Path(folder)).touch()
    # Standard input closes when the run ends, however it ends.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        with connection:
            _fork(functools.partial(_watch, listener, connection.fileno(), run_engine))
    listener.close()
    with contextlib.suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this waits for all of them.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _cuda_started() -> bool:
    """Starting CUDA opens this device. The driver is not asked: that too can spoil a fork."""
    descriptors = Path("/proc/self/fd").iterdir()
    return any(descriptor.resolve().name == "nvidia-uvm" for descriptor in descriptors)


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


def _watch(listener: socket.socket, descriptor: int, run_engine: Callable[[int], None]) -> None:
    """Reports how the engine ends, and kills it and its compilers once nobody listens.

    This takes a process of its own, because a hung engine notices nothing.
    """
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def engine() -> None:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        run_engine(descriptor)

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
