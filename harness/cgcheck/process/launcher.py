"""Starts the one process that does the slow imports, from which every child is forked."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from cgcheck.process.python import python_calling
from cgcheck.process.variables import engine_variables

SOCKET, LOG = "socket", "launcher.log"
READY = "ready"  # This file exists once the imports are done.
_LONGEST_SOCKET_FOLDER = 50
_SECONDS_TO_END = 30


@contextlib.contextmanager
def launch(
    entry: str, emulated: bool, notices: int | None = None, keyboard: int | None = None
) -> Iterator[Path]:
    """Gives its folder, which only this user can enter, with the socket and the children's logs.

    `entry` names their module. They write their progress to the file descriptor `notices`, and one
    that is being debugged reads from `keyboard`.
    """
    variables = engine_variables() | {"PYTHONUNBUFFERED": "1"}
    too_long = len(tempfile.gettempdir().encode()) > _LONGEST_SOCKET_FOLDER
    folder = Path(tempfile.mkdtemp(prefix="cgcheck-", dir="/tmp" if too_long else None))
    with (
        socket.socket(socket.AF_UNIX) as listener,
        (folder / LOG).open("w") as log,
        open(os.devnull) as nothing,
    ):
        listener.bind(str(folder / SOCKET))
        listener.listen(256)
        descriptors = (
            listener.fileno(),
            log.fileno() if notices is None else notices,
            nothing.fileno() if keyboard is None else keyboard,
        )
        arguments = entry, emulated, str(folder), *descriptors
        server = subprocess.Popen(
            python_calling("cgcheck.process.server.main", *arguments),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            env=variables,
            start_new_session=True,
        )
    try:
        yield folder
    finally:
        if (folder / READY).exists():  # It then ends its children once its input closes.
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.communicate(timeout=_SECONDS_TO_END)
        with server:  # Closes its input, and waits for it.
            server.kill()
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """SIGTERM then unwinds the stack as Ctrl-C does. Only the main thread can have it so."""
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            undo.callback(signal.signal, signal.SIGTERM, previous)
        yield


def new_log(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}.log"
