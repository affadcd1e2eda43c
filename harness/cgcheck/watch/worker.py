"""Runs inside a server's worker: judges what is seen, prints findings, and saves them."""

import contextlib
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from cgcheck.checks.live import below_the_promise, not_finite, stale_addresses
from cgcheck.core.errors import BadInput
from cgcheck.core.evidence import StepEvidence
from cgcheck.core.files import write_atomically
from cgcheck.core.finding import CHECKS, Check, Finding
from cgcheck.core.live import LiveBatch, LiveFacts
from cgcheck.core.secrets import masked
from cgcheck.core.spec import Mode
from cgcheck.core.step import BatchKind
from cgcheck.core.survey import Environment
from cgcheck.core.text import printable
from cgcheck.planning.selection import Selection
from cgcheck.results.ownership import stamped
from cgcheck.results.run import FORMAT, Case, Run, Verdict
from cgcheck.watch.files import new_worker_folder, save_worker
from cgcheck.watch.history import scenario_of

_KEPT_STEPS, _MOST_FINDINGS = 16, 100
_PAUSE_FOR_A_SECOND_S_WORK = 500
"""Saving holds up the worker, and may take a fifth of a percent of its time."""
_NOT_CHECKED = ("outputs, cache writes and padding, which need a twin: see `cgcheck diagnose`",)
_NO_PROMISE = "whether a step got the graph that it could have, which depends on other ranks here"
_Group = tuple[Mode, BatchKind, bool]
"""The steps of one case: their mode, their kind, and whether they are padded."""


class WatchedWorker:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._own = new_worker_folder(self._folder)
        self._facts: LiveFacts | None = None
        self._steps: Counter[_Group] = Counter()
        self._latest: deque[LiveBatch] = deque(maxlen=_KEPT_STEPS)
        self._before_a_finding: list[LiveBatch] = []
        self._findings: dict[tuple[str, str], tuple[_Group, Finding]] = {}
        self._off = ""
        self._saving = threading.RLock()
        self._saved = self._seen = self._quiet = 0
        self._due = 0.0

    def started(self, facts: LiveFacts) -> None:
        if facts != self._facts:
            self._facts = facts
            rank = "" if facts.rank is None else f" on rank {facts.rank}"
            self._say(f"watching {facts.backend} with {facts.graphs}{rank}")
            self.save(now=True)

    def stepped(self, batch: LiveBatch, replayed: bool) -> None:
        self._steps[_group(batch)] += 1
        self._latest.append(batch)
        if self._facts and not (replayed and batch.dispatched == "full"):
            self._found(batch, below_the_promise(self._facts, batch, replayed))

    def compared(self, batch: LiveBatch, evidence: StepEvidence) -> None:
        self._found(batch, stale_addresses(evidence))

    def not_finite(self, batch: LiveBatch) -> None:
        if self._facts and ("non-finite", f"{batch.dispatched} steps") not in self._findings:
            self._found(batch, [not_finite(self._facts, batch)])

    def turned_off(self, cause: str) -> None:
        self._off = f"watch turned itself off: {masked(cause)}"
        self._say(f"warning: {self._off}. The server goes on unwatched.")
        with contextlib.suppress(Exception):  # Saving may be what went wrong.
            self.save(now=True)

    def save(self, now: bool) -> None:
        """While the server is busy, only now and then."""
        steps, began = sum(dict(self._steps).values()), time.thread_time()
        # A slow step must not pass for a pause.
        self._quiet, self._seen = (self._quiet + 1) * (steps == self._seen), steps
        if now or (steps != self._saved and (self._quiet > 1 or time.monotonic() >= self._due)):
            with self._saving:
                save_worker(self._own, self._run())
                self._write_scenarios()
            self._saved, work = steps, time.thread_time() - began
            self._due = time.monotonic() + _PAUSE_FOR_A_SECOND_S_WORK * work

    def _found(self, batch: LiveBatch, findings: Iterable[Finding]) -> None:
        known = len(self._findings)
        for finding in findings:
            key = finding.kind, finding.field
            if key not in self._findings and len(self._findings) < _MOST_FINDINGS:
                rank = finding.at.rank if finding.at else None
                ranks = () if rank is None else (rank,)
                self._findings[key] = _group(batch), replace(finding, ranks=ranks)
                self._say(f"{finding.step}: {finding.kind}: {finding.message}")
        if len(self._findings) > known:
            earlier = [each for each in self._latest.copy() if each.number < batch.number]
            with_it = [*earlier, batch] if batch.names else earlier
            self._before_a_finding = self._before_a_finding or with_it
            self.save(now=True)  # The step may be the server's last.

    def _say(self, text: str) -> None:
        """In one write, so that the lines of several workers do not mix."""
        with contextlib.suppress(OSError):
            os.write(2, f"cgcheck watch: {printable(text)}\n".encode(errors="backslashreplace"))

    def _run(self) -> Run:
        facts, findings = self._facts, list(self._findings.values())
        groups = dict.fromkeys((group for group, _ in findings), 0) | dict(self._steps)
        cases = [
            _case(facts, group, steps, tuple(f for of, f in findings if of == group))
            for group, steps in groups.items()
            if facts
        ]
        promised = not facts or facts.engine or facts.graphs == "NONE"
        advice = (
            "Next: `cgcheck diagnose --scenarios FILE -- vllm serve ...` runs the steps before the "
            "finding on a twin, and looks for flags that pass. FILE is a steps*.toml beside the "
            "results."
        )
        return Run(
            format=FORMAT,
            environment=facts.environment if facts else Environment("unknown"),
            incomplete=self._off,
            selection=Selection(command="watch"),
            not_checked=(*_NOT_CHECKED, *([] if promised else [_NO_PROMISE])),
            advice=(advice,) if findings else (),
            cases=cases,
        )

    def _write_scenarios(self) -> None:
        if not ((facts := self._facts) and facts.first_of_its_batch):
            return
        named = {"the first finding": self._before_a_finding, "the last steps": self._latest.copy()}
        with contextlib.suppress(BadInput):  # Steps that no scenario can hold are no finding.
            made = (scenario_of(name, list(batches), facts) for name, batches in named.items())
            if scenarios := list(filter(None, made)):
                name = f"steps-rank{facts.rank}.toml" if facts.rank else "steps.toml"
                write_atomically(self._folder / name, stamped(name, scenarios))


def _group(batch: LiveBatch) -> _Group:
    requests = len(batch.names)
    kind: BatchKind = "mixed"
    if not batch.prompts:
        kind = "speculative" if batch.tokens > requests > 0 else "decode"
    elif batch.prompts == requests:
        kind = "prefill"
    return batch.dispatched, kind, batch.padded_tokens > batch.tokens


def _case(facts: LiveFacts, group: _Group, steps: int, findings: tuple[Finding, ...]) -> Case:
    mode, kind, padded = group
    worker = "watched" if facts.rank is None else f"watched+rank{facts.rank}"
    name = f"{facts.backend}/{worker}/{facts.graphs}/{mode}-{'padded-' if padded else ''}{kind}"
    checks: tuple[Check, ...] = ("mode",) if mode == "eager" else ("mode", "addresses")
    verdict: Verdict = "fail" if findings else "pass"
    waived = {check: "it takes a driven engine" for check in CHECKS if check not in checks}
    waived |= {"addresses": "no graph ran"} if mode == "eager" else {}
    seen = name, facts.backend, mode, kind, padded, verdict, findings
    return Case(*seen, steps=steps, checks=checks, waived=waived)
