"""The children of one task, a rank each. They agree through the host, and stop together."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.evidence import EngineFailure, StepEvidence
from cgcheck.core.ranks import name_ranks
from cgcheck.core.user_model import UserModel
from cgcheck.process import messages
from cgcheck.process.child import Child, Stopped
from cgcheck.process.launcher import new_log
from cgcheck.process.resources import GIB

_IMPORT_SECONDS = 900
_LONGEST_PHASE_SECONDS = 3600
_MOST_BYTES_TO_SHRINK = 12 * GIB
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_FOR_THE_OTHERS = 1.0
"""A rank that loses a peer may raise before the peer's death is known."""
_MILESTONES = messages.Phase | messages.Gather | messages.Repeated | StepEvidence
"""All ranks send the same number of these."""
_EVIDENCE = StepEvidence | messages.Inspected | messages.Compared | messages.Repeated


class Cancelled(Exception):
    """The group's owner no longer waits for it."""


class Group:
    def __init__(
        self, jobs: Sequence[messages.Job], patience: float, cancelled: Callable[[], bool] = bool
    ) -> None:
        self._children = [Child(job) for job in jobs]
        self._patience, self._cancelled = patience, cancelled
        self._milestones = [0] * len(jobs)
        self._in_a_collective = [False] * len(jobs)
        self._votes: dict[int, messages.Gather] = {}
        self._ends: dict[int, messages.Raised | messages.Exited] = {}
        self._working = set(range(len(jobs)))

    @property
    def may_have_work(self) -> bool:
        """On the GPU."""
        return bool(self._working)

    @property
    def doing(self) -> str:
        return self._children[0].phase.during

    @property
    def resident_bytes(self) -> int:
        return sum(child.resident_bytes for child in self._children)

    def send(self, message: object) -> None:
        for rank, child in enumerate(self._children):
            self._working.add(rank)
            child.send(message)

    def receive(self, last: type = object) -> Iterator[tuple[int, Any]]:
        """Messages with their ranks, until each rank has sent one of the type `last`."""
        done: set[int] = set()
        heard = phase_began = time.monotonic()
        while len(done) < len(self._children):
            for rank, message in self._arrivals():
                if isinstance(message, messages.Waiting):
                    self._in_a_collective[rank] = message.for_peers
                    continue
                heard = time.monotonic()
                if isinstance(message, messages.Phase):
                    phase_began = heard
                elif isinstance(message, messages.Gather):
                    self._votes[rank] = message
                elif not isinstance(message, messages.Started | messages.Pulse):
                    done |= {rank} if isinstance(message, last) else set()
                    yield rank, message
            if self._ends:
                yield from self._last_words()
                raise self._ended()
            self._count_votes(done)
            importing = any(child.phase.blame == "error" for child in self._children)
            patience = _IMPORT_SECONDS if importing else self._patience
            if self._patience == math.inf:
                continue
            if time.monotonic() - heard > patience:
                if not any(child.compiles() for child in self._children):
                    raise self._hung(f"no progress for {patience:g} s", done)
                heard = time.monotonic()
            if time.monotonic() - phase_began > _LONGEST_PHASE_SECONDS:
                for child in self._children:
                    child.compiles()  # For its stack.
                raise self._hung(f"still busy after {_LONGEST_PHASE_SECONDS} s", done)

    def close(self) -> None:
        for child in self._children:
            child.hang_up()
        for child in self._children:
            child.close()

    def _arrivals(self) -> Iterator[tuple[int, Any]]:
        if self._cancelled():
            raise Cancelled
        alive = {c.fileno(): n for n, c in enumerate(self._children) if n not in self._ends}
        ready: Any = wait(list(alive), _SECONDS_BETWEEN_LOOKS)
        for rank in map(alive.__getitem__, ready):
            message = self._children[rank].read()
            self._milestones[rank] += isinstance(message, _MILESTONES)
            match message:
                case messages.Done() | messages.Raised(left_no_work=True):
                    self._working.discard(rank)
            if isinstance(message, messages.Raised | messages.Exited):
                self._ends[rank] = message
            else:
                yield rank, message

    def _count_votes(self, done: set[int]) -> None:
        """Answers once all have voted. A rank that skipped a rerun would hang the others."""
        if not self._votes or len(done | set(self._votes)) < len(self._children):
            return
        votes, self._votes = self._votes, {}
        topics = [votes[n].topic if n in votes else "nothing" for n in range(len(self._children))]
        if len(set(topics)) > 1:
            cause = f"the ranks are out of step, and ask each other about {' and '.join(topics)}"
            raise Stopped(EngineFailure("error", self._children[min(votes)].phase.during, cause))
        self.send([votes[rank].value for rank in sorted(votes)])

    def _last_words(self) -> Iterator[tuple[int, Any]]:
        """The evidence of the others may explain the end of one."""
        deadline = time.monotonic() + _SECONDS_FOR_THE_OTHERS
        while len(self._ends) < len(self._children) and time.monotonic() < deadline:
            yield from (each for each in self._arrivals() if isinstance(each[1], _EVIDENCE))

    def _ended(self) -> Stopped:
        dead = [rank for rank, end in self._ends.items() if isinstance(end, messages.Exited)]
        ranks = sorted(dead or self._ends)
        return self._naming(ranks, self._children[ranks[0]].ended(self._ends[ranks[0]]))

    def _hung(self, cause: str, done: set[int]) -> Stopped:
        """Blames those that have got least far, unless they only wait for the others."""
        standing = [
            (rank in done or rank in self._votes or waits, count)
            for rank, (waits, count) in enumerate(
                zip(self._in_a_collective, self._milestones, strict=True)
            )
        ]
        ranks = [rank for rank, own in enumerate(standing) if own == min(standing)]
        return self._naming(ranks, self._children[ranks[0]].hung(cause))

    def _naming(self, ranks: list[int], failure: EngineFailure) -> Stopped:
        if len(self._children) == 1:
            return Stopped(failure)
        during = f"{failure.during}, on {name_ranks(ranks)}"
        at = failure.at and replace(failure.at, rank=ranks[0])
        return Stopped(replace(failure, during=during, at=at, ranks=tuple(ranks)))


def ask(launcher: Path, task: messages.Task, gpu: str | None) -> Any:
    """For a task with one answer."""
    job = messages.Job(task, new_log(launcher), gpu)
    most = _MOST_BYTES_TO_SHRINK if isinstance(task, UserModel) else math.inf
    group: Group = Group([job], _IMPORT_SECONDS, lambda: group.resident_bytes > most)
    with contextlib.closing(group):
        try:
            _, answer = next(group.receive())
        except Cancelled:
            answer = BadInput(f"shrinking it takes more than {most // GIB} GiB of memory")
        except Stopped as stop:
            failure = stop.failure
            raise BrokenRun(f"{failure.during}: {failure.cause}\n\n{failure.log}".strip()) from None
    if isinstance(answer, BadInput):
        raise answer
    return answer
