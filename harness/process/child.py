"""The host's end of the connection to a child. It turns its death or its silence into evidence."""

import contextlib
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from harness.core.errors import BadInput, BrokenRun
from harness.core.evidence import EngineFailure, FailureKind
from harness.process import messages
from harness.process.launcher import LOG, SOCKET, new_log

_IMPORT_SECONDS = 900
_LONGEST_PHASE_SECONDS = 3600
_SECONDS_BETWEEN_LOOKS = 0.2
_LOG_TAIL = 3000
_STACK = "(most recent call first):"
_FRAMES = 10


class Cancelled(Exception):
    """The child's owner no longer waits for it."""


class Stopped(Exception):
    def __init__(self, failure: EngineFailure) -> None:
        self.failure = failure


class Child:
    def __init__(
        self, job: messages.Job, patience: float, cancelled: Callable[[], bool] = bool
    ) -> None:
        self._log, self._patience, self._cancelled = job.log, patience, cancelled
        self._pid: int | None = None
        self._phase = messages.Phase("import", "importing vLLM")
        self._socket = socket.socket(socket.AF_UNIX)
        self._connection = Connection(os.dup(self._socket.fileno()))
        with contextlib.suppress(OSError):
            self._socket.connect(str(job.log.with_name(SOCKET)))
        self.send(job)

    def send(self, message: object) -> None:
        # If the process is gone, `receive` says how it went.
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> Any:
        since = time.monotonic()
        while True:
            patience = self._patience if self._phase.blame != "error" else _IMPORT_SECONDS
            answered = self._answers_within(patience)
            if not (answered or self._runs_nvcc()):
                raise self._hung(f"no progress for {patience:g} s")
            if time.monotonic() - since > _LONGEST_PHASE_SECONDS:
                raise self._hung(f"still busy after {_LONGEST_PHASE_SECONDS} s")
            if not answered:
                continue
            try:
                message = self._connection.recv()
            except (EOFError, OSError, pickle.UnpicklingError):
                raise self._stopped("the process ended") from None
            match message:
                case messages.Started():
                    self._pid = message.pid
                case messages.Phase():
                    self._phase, since = message, time.monotonic()
                case messages.Pulse():
                    pass
                case messages.Raised():
                    raise self._stopped(message.cause, message.kind, message.exception)
                case messages.Exited():
                    raise self._stopped(_describe_exit(message.code))
                case _:
                    return message

    def close(self) -> None:
        """Hanging up has the process killed. Waits for that, so that its GPU memory is free."""
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(30 if self._pid else 0)
            while self._socket.recv(1 << 16):
                pass
        self._connection.close()

    def _answers_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._cancelled():
            if self._connection.poll(min(seconds, _SECONDS_BETWEEN_LOOKS)):
                return True
            if time.monotonic() > deadline:
                return False
        raise Cancelled

    def _runs_nvcc(self) -> bool:
        """DeepGEMM calls it from C++, and meanwhile the child cannot say that it is alive."""
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._pid).children(recursive=True) if self._pid else []
            return any(child.name() == "nvcc" for child in children)
        return False

    def _hung(self, cause: str) -> Stopped:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, messages.STACK_SIGNAL)
                time.sleep(0.5)
        return self._stopped(cause, "error" if self._phase.blame == "error" else "hang")

    def _stopped(self, cause: str, kind: FailureKind | None = None, exception: str = "") -> Stopped:
        log = self._log if self._pid else self._log.with_name(LOG)
        text = log.read_text(errors="replace") if log.exists() else ""
        kind, during, at = kind or self._phase.blame, self._phase.during, self._phase.at
        return Stopped(EngineFailure(kind, during, cause, _excerpt(text), at, exception))


def _excerpt(log: str) -> str:
    """The end of the log, or the innermost frames of the stack that a signal left there."""
    log = log.rpartition(messages.SCENARIO_MARK)[2]
    _, found, stack = log.rpartition(_STACK)
    if found:
        return "\n".join([f"Stack {_STACK}", *stack.strip("\n").splitlines()[:_FRAMES]])
    return log[-_LOG_TAIL:]


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the process exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"the process was killed by {names.get(-code, f'signal {-code}')}"


def ask(launcher: Path, task: messages.Task, gpu: str | None) -> Any:
    """For a task with one answer."""
    job = messages.Job(task, new_log(launcher), gpu)
    with contextlib.closing(Child(job, _IMPORT_SECONDS)) as child:
        try:
            answer = child.receive()
        except Stopped as stop:
            failure = stop.failure
            raise BrokenRun(f"{failure.during}: {failure.cause}\n\n{failure.log}".strip()) from None
    if isinstance(answer, BadInput):
        raise answer
    return answer
