"""Runs engines under MPS, where one's fault on the GPU stops them all, and yet costs one case.

No stop under MPS is believed. The engine starts again without it, and runs all that it had run.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from cgcheck.core.evidence import EngineFailure, Evidence
from cgcheck.core.spec import EngineSpec
from cgcheck.process import messages, mps
from cgcheck.process.engine_slot import EngineSlot
from cgcheck.process.gpu_room import GpuRoom
from cgcheck.process.group import Cancelled
from cgcheck.scenarios.scenario import Scenario

_SECONDS_TO_A_DEADLOCK = 30
"""MPS itself can cause one, so a hang that does not recur is nobody's fault."""


class MpsSlot(EngineSlot):
    def __init__(
        self,
        launcher: Path,
        gpus: Sequence[str],
        patience: float,
        cancelled: Callable[[], bool],
        scrutiny: messages.Scrutiny,
        room: GpuRoom | None,
        uuid: str,
        alone: bool,
    ) -> None:
        """`uuid` is that of the first GPU. For a worker that is `alone`, only ranks share it."""
        super().__init__(
            launcher, gpus, patience, lambda: cancelled() or self._orphaned, scrutiny, room
        )
        self._uuid, self._alone, self._unwanted = uuid, alone, cancelled
        self._timeout = self._patience
        self._server: mps.Server | None = None
        self._history: list[Scenario] = []
        self._ended_it = False

    def run(
        self, spec: EngineSpec, scenario: Scenario, shares_references: bool = False
    ) -> Evidence:
        if not self._has(spec):
            self._turn_to(spec)
            self._server = self._server_for(spec)
        self._patience = min(self._timeout, _SECONDS_TO_A_DEADLOCK if self._server else math.inf)
        if not (server := self._server):
            return super().run(spec, scenario, shares_references)
        with server.in_use():
            try:
                evidence = super().run(spec, scenario, shares_references)
            except Cancelled:
                if self._unwanted():
                    raise
                evidence = Evidence()
            if server.serves and not evidence.failure:
                self._history.append(scenario)
                return evidence
            stop, ended, ended_it = evidence.failure, not server.serves, self._ended_it
            why = f"{stop.during}: {stop.cause}" if stop else "another engine has stopped there"
            evidence = self._without_mps(spec, scenario, shares_references, why)
            if ended and _blames_the_backend(evidence.failure):
                server.note_a_repeat()
        if stop and stop.kind != "hang" and not evidence.failure:
            if ended_it:  # Of all that a fault has stopped, the first to notice answers for it.
                self._end_group()  # The others may need its room.
            unexplained = ended_it and not server.has_a_repeat()
            if unexplained or (_blames_the_backend(stop) and not ended):
                evidence.failure = _unrepeated(stop)
        return evidence

    def explain(self, request: messages.Explain, evidence: Evidence) -> None:
        """That may well crash, which is no other engine's business."""
        if self._server and self._spec:
            self._without_mps(self._spec, self._history.pop(), False, "a case has failed")
        super().explain(request, evidence)

    def close(self) -> None:
        has_ranks = self._spec and self._spec.setup.ranks.count > 1
        super().close()
        if self._server and has_ranks:
            self._server.end()
        self._server, self._history, self._ended_it = None, [], False

    @property
    def _orphaned(self) -> bool:
        return self._server is not None and not self._server.serves

    def _another(self) -> EngineSlot:
        own = self._launcher, self._gpus, self._timeout, self._unwanted
        return MpsSlot(*own, messages.Scrutiny(), self._room, self._uuid, self._alone)

    def _server_for(self, spec: EngineSpec) -> mps.Server | None:
        """A rank that spins for its peer deadlocks with other engines' kernels on one server."""
        if spec.setup.ranks.count == 1:
            return None if self._alone else mps.server_for(self._launcher, self._uuid)
        shared = len(self._gpus) == 1
        return mps.server_for(self._launcher, self._uuid, private=True) if shared else None

    def _job(self, task: messages.EngineTask, log: Path, rank: messages.Rank) -> messages.Job:
        """The server numbers the GPUs in its own way."""
        job = super()._job(task, log, rank)
        return replace(job, gpu=self._uuid, mps=self._server.folder) if self._server else job

    def _end_group(self) -> None:
        """A client that goes while the GPU has work of it leaves the others in an unknown state."""
        if self._server and self._group and self._group.may_have_work:
            self._ended_it = self._server.end()
        super()._end_group()

    def _without_mps(
        self, spec: EngineSpec, scenario: Scenario, shares: bool, why: str
    ) -> Evidence:
        history = self._history
        self._turn_to(spec)
        self._patience = self._timeout
        with contextlib.suppress(OSError):  # The disk may be full.
            next(iter(self._logs)).write_text(f"Starting again without MPS ({why})\n", "utf-8")
        for earlier in history:
            evidence = super().run(spec, earlier, shares)
            if failure := evidence.failure:
                during = f"{failure.during}, in the earlier scenario {earlier.slug}"
                return Evidence(evidence.facts, failure=replace(failure, during=during, at=None))
        return super().run(spec, scenario, shares)


def _blames_the_backend(failure: EngineFailure | None) -> bool:
    return failure is not None and failure.kind not in ("error", "refusal")


def _unrepeated(stop: EngineFailure) -> EngineFailure:
    cause = (
        f"{stop.cause.rstrip('.')}. That was under MPS, and no engine has stopped without it. "
        "It may be a rare crash of any engine on this GPU; --no-mps would name that one"
    )
    return EngineFailure("error", stop.during, cause, stop.log)
