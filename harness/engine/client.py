"""Talks to an engine's process, and turns its death or its silence into evidence."""

import contextlib
import functools
import os
import pickle
import signal
import socket
import time
import uuid
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness.engine import messages
from harness.engine.launcher import launcher_log, socket_path
from harness.errors import BadInput, BrokenRun
from harness.evidence import EngineFacts, Evidence, Mishap, StepEvidence
from harness.own_model import OwnModel, Shrunk
from harness.scenario import Scenario
from harness.spec import EngineSpec
from harness.survey import Survey

_IMPORT_SECONDS = 900
_LONGEST_PHASE_SECONDS = 3600
_SECONDS_BETWEEN_LOOKS = 0.2
_LOG_TAIL = 3000
_STACK = "(most recent call first):"
_FRAMES = 10


class Cancelled(Exception):
    """The engine's owner no longer waits for it."""


class _Stopped(Exception):
    def __init__(self, mishap: Mishap) -> None:
        self.mishap = mishap


class _Process:
    def __init__(
        self,
        launcher: Path,
        job: messages.Job,
        patience: float,
        cancelled: Callable[[], bool] = bool,
    ) -> None:
        self._cancelled = cancelled
        self._launcher = launcher
        self._job = job
        self._patience = patience
        self._pid: int | None = None
        self._phase = messages.Phase("importing vLLM", "error")
        self._socket = socket.socket(socket.AF_UNIX)
        self._connection = Connection(os.dup(self._socket.fileno()))
        with contextlib.suppress(OSError):
            self._socket.connect(str(socket_path(launcher)))
        self.send(job)

    def send(self, message: object) -> None:
        # If the process is gone, `receive` says how it went.
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> Any:
        since = time.monotonic()
        while True:
            patience = self._patience if self._phase.blame != "error" else _IMPORT_SECONDS
            if not self._answers_within(patience):
                raise self._hung(f"no progress for {patience:g} s")
            if time.monotonic() - since > _LONGEST_PHASE_SECONDS:
                raise self._hung(f"still busy after {_LONGEST_PHASE_SECONDS} s")
            try:
                message = self._connection.recv()
            except (EOFError, OSError, pickle.UnpicklingError):
                raise self._stopped("the process ended", self._phase.blame) from None
            match message:
                case messages.Started():
                    self._pid = message.pid
                case messages.Phase():
                    self._phase, since = message, time.monotonic()
                case messages.Pulse():
                    pass
                case messages.Raised():
                    raise self._stopped(message.cause, message.kind or self._phase.blame)
                case messages.Exited():
                    raise self._stopped(_describe_exit(message.code), self._phase.blame)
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

    def _hung(self, cause: str) -> _Stopped:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGUSR1)  # It writes its stack to its log.
                time.sleep(0.5)
        return self._stopped(cause, "error" if self._phase.blame == "error" else "hang")

    def _stopped(self, cause: str, kind: Any) -> _Stopped:
        log = Path(self._job.log) if self._pid else launcher_log(self._launcher)
        text = log.read_text(errors="replace") if log.exists() else ""
        return _Stopped(Mishap(kind, self._phase.during, cause, _excerpt(text)))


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


def _new_log(launcher: Path) -> Path:
    return launcher / f"{uuid.uuid4().hex}.log"


def take_survey(launcher: Path, task: messages.SurveyTask, gpu: str | None) -> Survey:
    survey: Survey = _ask(launcher, task, gpu)
    return survey


def shrink_model(launcher: Path, model: OwnModel, gpu: str | None) -> Shrunk:
    answer: Shrunk | BadInput = _ask(launcher, model, gpu)
    if isinstance(answer, BadInput):
        raise BadInput(f"--model {model.given}: {answer}")
    return answer


def _ask(launcher: Path, task: messages.SurveyTask | OwnModel, gpu: str | None) -> Any:
    process = _Process(launcher, messages.Job(task, str(_new_log(launcher)), gpu), _IMPORT_SECONDS)
    try:
        return process.receive()
    except _Stopped as stop:
        mishap = stop.mishap
        raise BrokenRun(f"{mishap.during}: {mishap.cause}\n\n{mishap.log}".strip()) from None
    finally:
        process.close()


class Engine:
    """Starts at its first scenario, and again after a scenario that it did not survive."""

    def __init__(
        self,
        launcher: Path,
        spec: EngineSpec,
        gpu: str | None,
        patience: float,
        shares_references: bool = False,
        cancelled: Callable[[], bool] = bool,
    ) -> None:
        self.spec = spec
        self._log = _new_log(launcher)
        self._log_read = 0
        job = messages.Job(spec, str(self._log), gpu, shares_references)
        self._launch = functools.partial(_Process, launcher, job, patience, cancelled)
        self._process: _Process | None = None
        self._facts: EngineFacts | None = None
        self._failed_start: Mishap | None = None

    def run(self, scenario: Scenario) -> Evidence:
        if self._failed_start:
            return Evidence(mishap=self._failed_start)
        evidence = Evidence()
        try:
            if self._process is None:
                self._process = self._launch()
                self._facts = self._process.receive()
            evidence.facts = self._facts
            self._process.send(scenario)
            while not isinstance(message := self._process.receive(), messages.Done):
                _add(evidence, message)
        except _Stopped as stop:
            evidence.mishap = stop.mishap
            if evidence.facts is None:
                self._failed_start = stop.mishap
            self.close()
        return evidence

    def new_log_text(self) -> str:
        if not self._log.exists():
            return ""
        with self._log.open("rb") as log:
            log.seek(self._log_read)
            text = log.read()
        self._log_read += len(text)
        return text.decode(errors="replace")

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None


def _add(
    evidence: Evidence, message: StepEvidence | messages.Compared | messages.Inspected
) -> None:
    if isinstance(message, StepEvidence):
        evidence.steps.append(message)
        return
    step = next(step for step in evidence.steps if step.label == message.label)
    if isinstance(message, messages.Inspected):
        step.inspection = message.inspection
    elif message.truth == "eager":
        step.against_eager = message.errors
    else:
        step.against_reference = message.errors
