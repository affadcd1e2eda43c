"""The life of an engine: it starts at its first scenario, and ends when another is wanted."""

import contextlib
import math
import textwrap
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from cgcheck.core.evidence import Choices, EngineFacts, EngineFailure, Evidence, StepEvidence
from cgcheck.core.secrets import masked
from cgcheck.core.spec import EngineSpec
from cgcheck.process import collate, messages
from cgcheck.process.child import Stopped
from cgcheck.process.gpu_room import GpuRoom
from cgcheck.process.group import Group
from cgcheck.process.launcher import new_log
from cgcheck.process.overlay import Overlay, Sources, write_overlay
from cgcheck.scenarios.scenario import Scenario

_UNFOLLOWED = messages.Scrutiny()
_SECONDS_BEFORE_MAKING_ROOM = 1
_PATCHED_AT_ONCE = 2
"""Where one bug hides another, each case runs with the first patch, and then with both."""


class EngineSlot:
    """Holds one engine at a time, and starts it again after a scenario that it did not survive."""

    def __init__(
        self,
        launcher: Path,
        gpus: Sequence[str],
        patience: float,
        cancelled: Callable[[], bool] = bool,
        scrutiny: messages.Scrutiny = _UNFOLLOWED,
        room: GpuRoom | None = None,
    ) -> None:
        """An engine takes the first of `gpus`, one for each of its ranks."""
        self._launcher, self._gpus = launcher, gpus
        self._patience = math.inf if scrutiny.debug else patience
        self._cancelled, self._scrutiny = cancelled, scrutiny
        self._room, self._claim = room, contextlib.ExitStack()
        self._explains = True
        self._spec: EngineSpec | None = None
        self._group: Group | None = None
        self._start: EngineFacts | EngineFailure | None = None
        self._choices = Choices()
        self._logs: dict[Path, int] = {}
        """That of each rank, and how much of it has been read."""
        self._overlay: Overlay = {}
        self._patched: dict[Sources, EngineSlot] = {}
        """The one that has run last comes last."""
        self._unpatched = self

    def holds(self, spec: EngineSpec) -> bool:
        """Whether that engine is alive here, with all that it has run."""
        return self._has(spec) and self._group is not None

    @property
    def starting(self) -> str:
        """What the engine does, until it is ready."""
        return group.doing if (group := self._group) and not self._start else ""

    def run(
        self, spec: EngineSpec, scenario: Scenario, shares_references: bool = False
    ) -> Evidence:
        ranks = spec.setup.ranks
        if not self._has(spec):
            self._turn_to(spec)
        if isinstance(self._start, EngineFailure):
            return Evidence(failure=self._start, choices=self._choices)
        evidence = Evidence()
        steps: list[list[StepEvidence]] = [[] for _ in range(ranks.count)]
        try:
            task = messages.EngineTask(spec, shares_references, self._scrutiny)
            group = self._group or self._launch(task)
            evidence.facts = self._start
            group.send(messages.Play(scenario, spec.forced))
            for rank, message in group.receive(messages.Done):
                if isinstance(message, messages.Done):
                    evidence.loaded += message.loaded
                    evidence.captures += message.captures
                    evidence.gpu_bytes = max(evidence.gpu_bytes, message.gpu_bytes)
                else:
                    collate.add(steps[rank], message)
        except Stopped as stop:
            evidence.failure = stop.failure
            self._start = evidence.facts or stop.failure
            self._end_group()
        evidence.steps, evidence.choices = collate.joined_steps(steps, ranks), self._choices
        return evidence

    def run_patched(self, spec: EngineSpec, scenario: Scenario, sources: Sources) -> Evidence:
        """Runs it on a second engine, which has these files in place of the installed ones."""
        if not self._has(spec):
            self._turn_to(spec)
        if not (patched := self._patched.pop(sources, None)):
            self._close_patched(keep=_PATCHED_AT_ONCE - 1)
            patched = self._another()
            patched._unpatched, patched._overlay = self, write_overlay(self._launcher, sources)
        self._patched[sources] = patched
        return patched.run(spec, scenario)

    def explain(self, request: messages.Explain, evidence: Evidence) -> None:
        """Adds to the evidence of the last run. An engine that dies of it is not asked again."""
        if not (self._group and self._explains):
            return
        try:
            self._group.send(request)
            for rank, message in self._group.receive(messages.Done):
                if isinstance(message, messages.Explained):
                    collate.add_explanation(evidence.steps, rank, message)
        except Stopped:
            self._explains = False
            self._end_group()

    def new_log_text(self) -> str:
        parts = []
        for rank, path in enumerate(self._logs):
            if path.exists():
                with path.open("rb") as log:
                    log.seek(self._logs[path])
                    text = masked(log.read().decode(errors="replace"))
                    self._logs[path] = log.tell()
                parts.append(
                    textwrap.indent(text, f"[rank {rank}] " if len(self._logs) > 1 else "")
                )
        parts += [textwrap.indent(s.new_log_text(), "[patched] ") for s in self._patched.values()]
        return "".join(parts)

    def close(self) -> None:
        self._close_patched()
        self._end_group()
        self._spec = self._start = None
        self._explains, self._choices = True, Choices()

    def _another(self) -> "EngineSlot":
        return EngineSlot(
            self._launcher, self._gpus, self._patience, self._cancelled, room=self._room
        )

    def _close_patched(self, keep: int = 0) -> None:
        while len(self._patched) > keep:
            self._patched.pop(next(iter(self._patched))).close()

    def _claim_room(self, room: GpuRoom, spec: EngineSpec) -> None:
        """A worker that kept one engine while it waits for room for another could wait for ever."""
        deadline = time.monotonic() + _SECONDS_BEFORE_MAKING_ROOM

        def cancelled() -> bool:
            if time.monotonic() > deadline:
                for other in {self._unpatched, *self._unpatched._patched.values()} - {self}:
                    other._end_group()
            return self._cancelled()

        self._claim.enter_context(room.claim(spec, self._gpus, cancelled))

    def _has(self, spec: EngineSpec) -> bool:
        return self._spec is not None and self._spec.id == spec.id

    def _turn_to(self, spec: EngineSpec) -> None:
        self.close()
        self._spec = spec
        self._logs = {new_log(self._launcher): 0 for _ in range(spec.setup.ranks.count)}

    def _launch(self, task: messages.EngineTask) -> Group:
        if self._room:
            self._claim_room(self._room, task.spec)
        count, store = len(self._logs), new_log(self._launcher).with_suffix(".store")
        jobs = [
            self._job(task, log, messages.Rank(number, count, store))
            for number, log in enumerate(self._logs)
        ]
        self._group = Group(jobs, self._patience, self._cancelled)
        facts = {}
        for rank, message in self._group.receive(EngineFacts):
            if isinstance(message, Choices):
                builders = tuple(sorted({*self._choices.builders, *message.builders}))
                self._choices = replace(message, builders=builders)
            else:
                facts[rank] = message
        self._start = collate.joined_facts([facts[rank] for rank in range(count)])
        return self._group

    def _job(self, task: messages.EngineTask, log: Path, rank: messages.Rank) -> messages.Job:
        gpus = ",".join(self._gpus[: rank.count]) or None
        return messages.Job(task, log, gpus, rank, overlay=self._overlay)

    def _end_group(self) -> None:
        if self._group:
            self._group.close()
            self._group = None
        self._claim.close()
