"""Ends a process that cgcheck has started, with all that it has started in turn."""

import contextlib
import os
from collections.abc import Iterator

import psutil

_SECONDS_TO_END = 2


def end_tree(root: psutil.Process) -> None:
    """Sends SIGTERM, and SIGKILL to whatever is left two seconds later."""
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = [*root.children(recursive=True), root]
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    stop(process)
            _, processes = psutil.wait_procs(processes, _SECONDS_TO_END)


@contextlib.contextmanager
def ending_with_this_block(pid: int) -> Iterator[None]:
    """Ends the tree of that child if it outlives the block, even if this process is killed.

    A killed process can do nothing, so a second one waits for its end of a pipe to close.
    """
    root, (closed, held) = psutil.Process(pid), os.pipe()
    if not (guard := os.fork()):
        try:
            os.setsid()
            os.close(held)
            os.read(closed, 1)
            end_tree(root)
        finally:
            os._exit(0)
    os.close(closed)
    try:
        yield
    finally:
        os.close(held)
        os.waitpid(guard, 0)
