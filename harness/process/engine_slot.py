"""The life of an engine: it starts at its first scenario, and ends when another is wanted."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.core.evidence import EngineFacts, EngineFailure, Evidence, StepEvidence
from harness.core.spec import EngineSpec
from harness.process import messages
from harness.process.child import Child, Stopped
from harness.process.launcher import new_log
from harness.scenarios.scenario import Scenario


class EngineSlot:
    """Holds one engine at a time, and starts it again after a scenario that it did not survive."""

    def __init__(
        self, launcher: Path, gpu: str | None, patience: float, cancelled: Callable[[], bool] = bool
    ) -> None:
        self._launcher, self._gpu = launcher, gpu
        self._patience, self._cancelled = patience, cancelled
        self._id: str | None = None
        self._child: Child | None = None
        self._start: EngineFacts | EngineFailure | None = None
        self._log, self._log_read = new_log(launcher), 0

    def holds(self, spec: EngineSpec) -> bool:
        """Whether that engine is alive here, with all that it has run."""
        return self._id == spec.id and self._child is not None

    def run(
        self, spec: EngineSpec, scenario: Scenario, shares_references: bool = False
    ) -> Evidence:
        if spec.id != self._id:
            self.close()
            self._id, self._log, self._log_read = spec.id, new_log(self._launcher), 0
        if isinstance(self._start, EngineFailure):
            return Evidence(failure=self._start)
        evidence = Evidence()
        try:
            child = self._child or self._launch(messages.EngineTask(spec, shares_references))
            evidence.facts = self._start
            child.send(scenario)
            while not isinstance(message := child.receive(), messages.Done):
                _add(evidence, message)
        except Stopped as stop:
            evidence.failure = stop.failure
            self._start = evidence.facts or stop.failure
            self._end_child()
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
        self._end_child()
        self._id = self._start = None

    def _launch(self, task: messages.EngineTask) -> Child:
        job = messages.Job(task, self._log, self._gpu)
        self._child = Child(job, self._patience, self._cancelled)
        self._start = self._child.receive()
        return self._child

    def _end_child(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


def _add(evidence: Evidence, message: Any) -> None:
    if isinstance(message, StepEvidence):
        evidence.steps.append(message)
        return
    # A repeat that was given other batches has steps of its own, and the engine will say so.
    for step in (step for step in evidence.steps if step.id == message.step):
        match message:
            case messages.Inspected(_, inspection):
                step.inspection = inspection
            case messages.Repeated(_, replayed):
                step.repeat_replayed = replayed
            case messages.Compared(_, "eager", errors):
                step.against_eager = errors
            case messages.Compared(_, "solo", errors):
                step.against_solo = errors
            case messages.Compared(_, "alone", errors):
                step.against_alone = errors
            case messages.Compared(_, "reference", errors):
                step.against_reference = errors
