"""The host's end of the connection to one child. It turns its death into evidence."""

import contextlib
import os
import pickle
import signal
import socket
from multiprocessing.connection import Connection
from typing import Any

import psutil
from msgspec.structs import replace

from cgcheck.core.evidence import EngineFailure, FailureKind
from cgcheck.core.secrets import masked, secret_variables
from cgcheck.process import messages
from cgcheck.process.compiling import compiles_in_silence
from cgcheck.process.launcher import LOG, SOCKET

_LOG_TAIL = 3000
_STACK = "(most recent call first):"
_FRAMES = 10
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU, signal.SIGXFSZ)
"""No fault of a process raises these."""
_BY_THE_MACHINE = ", from outside; if memory was short, run fewer engines at once with -n"


class Stopped(Exception):
    def __init__(self, failure: EngineFailure) -> None:
        self.failure = failure


class Child:
    def __init__(self, job: messages.Job) -> None:
        self._log = job.log
        self._pid: int | None = None
        self.phase = messages.Phase("import", "importing vLLM")
        self._socket = socket.socket(socket.AF_UNIX)
        self._connection = Connection(os.dup(self._socket.fileno()))
        with contextlib.suppress(OSError):
            self._socket.connect(str(job.log.with_name(SOCKET)))
        self.send((job, secret_variables()))

    @property
    def resident_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(self._pid).memory_info().rss) if self._pid else 0
        return 0

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: object) -> None:
        # If the process is gone, `read` says how it went.
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def read(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, OSError, pickle.UnpicklingError):
            return messages.Exited(None)
        match message:
            case messages.Started():
                self._pid = message.pid
            case messages.Phase():
                self.phase = message
        return message

    def hang_up(self) -> None:
        """This has the process killed."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Waits until the process has ended, so that its GPU memory is free."""
        self.hang_up()
        with contextlib.suppress(OSError), self._socket:
            self._socket.settimeout(30 if self._pid else 0)
            while self._socket.recv(1 << 16):
                pass
        self._connection.close()

    def compiles(self) -> bool:
        """Of one that is silent. It leaves its stack in its log."""
        return self._pid is not None and compiles_in_silence(self._pid, self._log)

    def ended(self, last: messages.Raised | messages.Exited) -> EngineFailure:
        if isinstance(last, messages.Raised):
            failure = self._failure(last.cause, last.kind, last.exception)
            return replace(failure, out_of_memory=last.out_of_memory)
        # One that was never forked went with the launcher, whose log says why.
        if self._pid and (last.code is None or -last.code in _FROM_OUTSIDE):
            return self._failure(f"{_describe_exit(last.code)}{_BY_THE_MACHINE}", "error")
        return self._failure(_describe_exit(last.code))

    def hung(self, cause: str) -> EngineFailure:
        return self._failure(cause, "error" if self.phase.blame == "error" else "hang")

    def _failure(
        self, cause: str, kind: FailureKind | None = None, exception: str = ""
    ) -> EngineFailure:
        log = self._log if self._pid else self._log.with_name(LOG)
        text = masked(log.read_text(errors="replace")) if log.exists() else ""
        kind, during, at = kind or self.phase.blame, self.phase.during, self.phase.at
        return EngineFailure(kind, during, cause, _excerpt(text), at, exception)


def _excerpt(log: str) -> str:
    """The end of the log, or the innermost frames of the stack that a signal left there."""
    lines = log.rpartition(messages.SCENARIO_MARK)[2].splitlines(keepends=True)
    log = "".join(line for line in lines if not line.startswith(messages.PHASE_MARK))
    _, found, stack = log.rpartition(_STACK)
    if found:
        return "\n".join([f"Stack {_STACK}", *stack.strip("\n").splitlines()[:_FRAMES]])
    return log[-_LOG_TAIL:]


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "the process ended"
    if code >= 0:
        return f"the process exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"the process was killed by {names.get(-code, f'signal {-code}')}"
