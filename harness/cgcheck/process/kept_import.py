"""Keeps a process that has imported vLLM for a while, so that the next run need only fork it.

The first run imports as usual, and leaves a copy of itself behind: the template. A later run's
process hands its descriptors to a fork of the template, and then waits in that fork's place.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil

from cgcheck.core.caches import cache_folder
from cgcheck.process.import_state import READ_LATER, ImportedFiles, process_key
from cgcheck.process.trees import end_tree

KEEP = "CGCHECK_KEEP_IMPORT"
_SECONDS_KEPT, _SECONDS_TO_ANSWER, _SECONDS_BETWEEN_LOOKS = 15 * 60, 5, 0.01
_MOST_TEMPLATES, _MOST_DESCRIPTORS = 3, 16
_STREAMS = (0, 1, 2)
_T = TypeVar("_T")


def templates_folder() -> Path:
    """It has a socket for each template. A template ends once its socket is gone."""
    return cache_folder() / f"kept-imports-{os.getuid()}"


class KeptImport:
    def __init__(self, purpose: object) -> None:
        """`purpose` tells one kind of import from another."""
        self._address = templates_folder() / process_key(purpose)
        self._files = ImportedFiles()

    def run(
        self, preload: Callable[[], object], request: _T, descriptors: Sequence[int] = ()
    ) -> tuple[_T, Sequence[int]]:
        """Returns in a process that has run `preload`, with one run's request and descriptors.

        That is this process, or else a fork of the template. This process then ends as that does.
        """
        if os.environ.get(KEEP) != "1" or not self._has_a_private_folder():
            preload()
            return request, descriptors
        if connection := self._connect():
            _wait_in_place_of_a_fork(connection, request, descriptors)
        with self._files.noting():
            preload()
        sys.stdout.flush()  # Or each later run would print it again.
        if child := os.fork():
            os.waitpid(child, 0)
            return request, descriptors
        try:
            _detach(descriptors)
            return _take_over(self._next_run())
        except BaseException:  # This copy must not go on with the first run's work.
            os._exit(1)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._address.unlink()

    def _has_a_private_folder(self) -> bool:
        """Users may share a cache, and whoever reaches a template can run code in it."""
        try:
            self._address.parent.mkdir(0o700, parents=True, exist_ok=True)
            status = self._address.parent.lstat()
        except OSError:
            return False
        return status.st_uid == os.getuid() and not status.st_mode & 0o077

    def _connect(self) -> socket.socket | None:
        """None unless a template answers that it is still fresh."""
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_SECONDS_TO_ANSWER)
        with contextlib.suppress(OSError), contextlib.chdir(self._address.parent):
            connection.connect(self._address.name)  # A socket's path has at most 108 bytes.
            if connection.recv(1):
                connection.settimeout(None)
                return connection
        connection.close()
        return None

    def _next_run(self) -> socket.socket:
        """Returns in a new fork for each run. The template itself ends here."""
        if not self._files.remember():
            os._exit(0)
        self.discard()
        os.chdir(self._address.parent)
        listener = socket.create_server(self._address.name, family=socket.AF_UNIX)
        os.chdir("/")
        own = self._address.stat()
        for old in sorted(self._address.parent.iterdir(), key=os.path.getmtime)[:-_MOST_TEMPLATES]:
            old.unlink(missing_ok=True)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        # It also ends, with an exception, once its socket is gone.
        while os.path.samestat(own, now := self._address.stat()):
            if not select.select([listener], [], [], 1)[0]:
                if time.time() > now.st_mtime + _SECONDS_KEPT:
                    self.discard()
            elif not self._files.are_unchanged():
                self.discard()
            else:
                connection, _ = listener.accept()
                os.utime(self._address)
                if not os.fork():
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    return connection
                connection.close()
        os._exit(0)


def _detach(descriptors: Sequence[int]) -> None:
    """Leaves the run's session and its tree of processes, and holds none of its files open."""
    os.setsid()
    if os.fork():
        os._exit(0)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in _STREAMS:
        os.dup2(nothing, stream)
    for descriptor in {nothing, *descriptors}:
        os.close(descriptor)


def _wait_in_place_of_a_fork(
    connection: socket.socket, request: object, descriptors: Sequence[int]
) -> NoReturn:
    socket.send_fds(connection, [b"."], [os.open(".", os.O_PATH), *_STREAMS, *descriptors])
    channel = Connection(connection.detach())
    channel.send((request, {name: os.environ[name] for name in READ_LATER & os.environ.keys()}))
    if (status := channel.recv()) < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _take_over(connection: socket.socket) -> tuple[_T, Sequence[int]]:
    """Returns in a fork that has the run's folder, streams and variables."""
    connection.send(b".")
    _, (folder, *descriptors), *_ = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)
    with Connection(connection.detach()) as channel:
        request, variables = channel.recv()
        if fork := os.fork():
            _report_the_end_of(fork, channel)
    os.setsid()
    os.fchdir(folder)
    os.close(folder)
    for stream in _STREAMS:
        os.dup2(descriptors[stream], stream)
        os.close(descriptors[stream])
    for name in READ_LATER:
        os.environ.pop(name, None)
    os.environ.update(variables)
    return request, descriptors[len(_STREAMS) :]


def _report_the_end_of(fork: int, channel: Connection) -> NoReturn:
    """Ends the fork, if the process that waits in its place has been ended."""
    while not (ended := os.waitpid(fork, os.WNOHANG))[0]:
        if channel.poll(_SECONDS_BETWEEN_LOOKS):
            end_tree(psutil.Process(fork))
            os._exit(0)
    channel.send(os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)
