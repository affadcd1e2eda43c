"""Ends a process that cgcheck has started, with all that it has started in turn."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

import psutil

_SECONDS_TO_END = 2


def end_tree(root: psutil.Process) -> None:
    """Sends SIGTERM, and SIGKILL to whatever is left two seconds later."""
    left = [root]
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        processes = []
        for parent in left:  # What has ignored SIGTERM may have started more since.
            with contextlib.suppress(psutil.NoSuchProcess):
                processes += [*parent.children(recursive=True), parent]
        for process in (processes := list(dict.fromkeys(processes))):
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                stop(process)
        _, left = psutil.wait_procs(processes, _SECONDS_TO_END)


@contextlib.contextmanager
def guarded(
    command: list[str], prepare: Callable[[], object] = tuple, **options: Any
) -> Iterator["subprocess.Popen[Any]"]:
    """Starts a child, and ends its tree if it outlives the block, even if this process is killed.

    A killed process can do nothing, so a guard waits for its end of a pipe to close. The guard is
    there before the child, which reports to it, and then calls `prepare`, before its `exec`.
    """
    with contextlib.ExitStack() as child, contextlib.ExitStack() as guard:
        with _interrupts_deferred():
            held = guard.enter_context(_guard())

            def report() -> None:
                os.write(held, b"%d" % os.getpid())
                prepare()

            process = child.enter_context(subprocess.Popen(command, preexec_fn=report, **options))
        yield process


@contextlib.contextmanager
def _guard() -> Iterator[int]:
    """Gives a pipe. Once that closes, the process whose id was written to it is ended."""
    closed, held = os.pipe()
    if not (guard := os.fork()):
        try:
            os.setsid()
            # Holding another guard's pipe would keep that guard waiting.
            os.closerange(3, closed)
            os.closerange(closed + 1, os.sysconf("SC_OPEN_MAX"))
            root = psutil.Process(int(os.read(closed, 32)))
            os.read(closed, 1)
            end_tree(root)
        finally:
            os._exit(0)
    os.close(closed)
    try:
        yield held
    finally:
        os.close(held)
        os.waitpid(guard, 0)


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Python ignores an exception in the hooks of a fork, so a Ctrl-C there would be lost."""
    caught: list[int] = []
    with contextlib.ExitStack() as undo:
        undo.callback(lambda: list(map(signal.raise_signal, caught)))
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, lambda arrived, _: caught.append(arrived))
                undo.callback(signal.signal, number, handler)
        yield
