"""Runs inside a server's worker: judges what is seen, prints findings, and saves them."""

import contextlib
import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from cgcheck.checks.describe import finding_at
from cgcheck.checks.live import (
    below_the_promise,
    drafter_without_its_graph,
    mismatches,
    not_finite,
    stale_addresses,
)
from cgcheck.core.errors import BadInput
from cgcheck.core.evidence import StepEvidence
from cgcheck.core.files import write_atomically
from cgcheck.core.finding import Finding, Kind
from cgcheck.core.live import Comparison, Graph, LiveBatch, LiveFacts, Outputs
from cgcheck.core.secrets import masked
from cgcheck.core.spec import Mode
from cgcheck.core.step import Role
from cgcheck.core.survey import Environment
from cgcheck.core.text import printable
from cgcheck.planning.selection import Selection
from cgcheck.results.ownership import stamped
from cgcheck.results.run import FORMAT, Run
from cgcheck.session.live.files import new_worker_folder, save_worker
from cgcheck.session.live.history import scenario_of
from cgcheck.session.live.known import bugs_behind
from cgcheck.session.live.progress import Progress, Pulse, Report
from cgcheck.session.live.tally import Group, Tally, describe_skips, group_of

FIRST_FINDING = "the first finding"
_KEPT_STEPS, _MOST_FINDINGS = 16, 100
_PAUSE_FOR_A_SECOND_S_WORK = 500
"""Saving holds up the worker, and may take a fifth of a percent of its time."""
_NO_OUTPUTS = "outputs, which `cgcheck watch --outputs` checks"
_ONLY_RERUNS = "what is wrong without a graph too, which `cgcheck diagnose --real` checks"
_NO_PROMISE = (
    "whether a step got the graph that it could have, which depends on more than its batch"
)
_ADVICE = (
    "Next: `cgcheck diagnose --scenarios FILE -- vllm serve ...` runs the steps before the "
    "finding on a twin, and looks for flags that pass. FILE is a steps*.toml beside the results. "
    "`cgcheck diagnose --real` does that on the deployment itself."
)
_NO_STEP = LiveBatch(0, (), (), (), (), 0, 0, "eager", 0, 0)


class WatchedWorker:
    def __init__(self, folder: str, outputs: Outputs) -> None:
        self._folder, self._outputs = Path(folder), outputs
        self._own = new_worker_folder(self._folder)
        self._progress = Progress(self._own) if outputs.thorough else None
        self._facts: LiveFacts | None = None
        self._tallies: defaultdict[Group, Tally] = defaultdict(Tally)
        self._latest: deque[LiveBatch] = deque(maxlen=_KEPT_STEPS)
        self._before_a_finding: list[LiveBatch] = []
        self._findings: dict[tuple[str, str], Finding] = {}
        self._replayed: set[tuple[Graph, bool]] = set()
        self._skipped: Counter[str] = Counter()
        self._off = ""
        self._saving = threading.RLock()
        self._events = self._saved = self._seen = self._quiet = 0
        self._due = 0.0

    def started(self, facts: LiveFacts) -> None:
        if facts != self._facts:
            is_new, self._facts = not self._facts, facts
            if is_new:
                rank = "" if facts.rank is None else f" on rank {facts.rank}"
                self._say(f"watching {facts.backend} with {facts.graphs}{rank}")
            self.save(now=True)

    def stepped(self, batch: LiveBatch, replayed: bool) -> None:
        self._tallies[group_of(batch)].steps += 1
        self._events += 1
        self._latest.append(batch)
        if self._progress:
            self._progress.beat(Pulse(batch.number, len(batch.names), batch.prompts))
        if self._facts and not (replayed and batch.dispatched == "full"):
            self._found(batch, below_the_promise(self._facts, batch, replayed))

    def compared(self, batch: LiveBatch, evidence: StepEvidence) -> None:
        self._found(batch, stale_addresses(evidence))

    def not_finite(self, batch: LiveBatch) -> None:
        if self._facts and ("non-finite", f"{batch.dispatched} steps") not in self._findings:
            self._found(batch, [not_finite(self._facts, batch)])

    def rerun(self, batch: LiveBatch, comparison: Comparison) -> None:
        self._tallies[group_of(batch)].add(comparison)
        self._events += 1
        if self._facts:
            self._found(batch, mismatches(self._facts, batch, comparison))

    def skipped(self, batch: LiveBatch, why: str) -> None:
        self._skipped[why] += bool(batch.names)
        self._events += 1

    def replayed(self, graph: Graph, padded: bool) -> None:
        self._replayed.add((graph, padded))

    def drafted(self, batch: LiveBatch, role: Role, ran: Mode, graphs: Sequence[Graph]) -> None:
        if self._facts:
            self._found(batch, drafter_without_its_graph(self._facts, batch, role, ran, graphs))

    def may_die_of(self, kind: Kind) -> None:
        if self._progress:
            self._progress.note_a_fatal_signal_as(kind)

    def stopped(self, kind: Kind, cause: str, batch: LiveBatch | None) -> None:
        rank = self._facts.rank if self._facts else None
        found = batch and finding_at(batch.evidence("target", rank), kind, cause)
        self._found(batch or _NO_STEP, [found or Finding(kind, cause, "as the server starts")])

    def turned_off(self, cause: str) -> None:
        self._off = f"watch turned itself off: {masked(cause)}"
        self._say(f"warning: {self._off}. The server goes on unwatched.")
        with contextlib.suppress(Exception):  # Saving may be what went wrong.
            self.save(now=True)

    def save(self, now: bool) -> None:
        """While the server is busy, only now and then."""
        events, began = self._events, time.thread_time()
        # A slow step must not pass for a pause.
        self._quiet, self._seen = (self._quiet + 1) * (events == self._seen), events
        if now or (events != self._saved and (self._quiet > 1 or time.monotonic() >= self._due)):
            with self._saving:
                tallies = dict(self._tallies)
                self._write_scenarios()
                save_worker(self._own, self._run(tallies))
                self._write_progress(tallies.values())
            self._saved, work = events, time.thread_time() - began
            self._due = time.monotonic() + _PAUSE_FOR_A_SECOND_S_WORK * work

    def _found(self, batch: LiveBatch, findings: Iterable[Finding]) -> None:
        known = len(self._findings)
        for finding in findings:
            role = finding.at.role if finding.at else ""
            key = finding.kind, finding.field or f"{finding.mode} {role}"
            if key not in self._findings and len(self._findings) < _MOST_FINDINGS:
                self._findings[key] = finding
                self._add(batch, finding)
        if len(self._findings) > known:
            # A request is compared with itself alone long after its steps have left `_latest`.
            steps = {each.number: each for each in (batch.before, *self._latest.copy()) if each}
            earlier = [steps[number] for number in sorted(steps) if number < batch.number]
            with_it = [*earlier, batch] if batch.names else earlier
            self._before_a_finding = self._before_a_finding or with_it
            self.save(now=True)  # The step may be the server's last.

    def _add(self, batch: LiveBatch, finding: Finding) -> None:
        tally, rank = self._tallies[group_of(batch)], finding.at.rank if finding.at else None
        tally.findings += (replace(finding, ranks=() if rank is None else (rank,)),)
        self._say(f"{finding.step}: {finding.kind}: {finding.message}")
        beside = list(self._findings.values())
        for bug in bugs_behind(finding, beside, batch, self._facts) if self._facts else ():
            if bug not in tally.bugs:
                tally.bugs += (bug,)
                self._say(f"this looks like the known bug {bug.text}")

    def _say(self, text: str) -> None:
        """In one write, so that the lines of several workers do not mix."""
        with contextlib.suppress(OSError):
            os.write(2, f"cgcheck watch: {printable(text)}\n".encode(errors="backslashreplace"))

    def _run(self, tallies: dict[Group, Tally]) -> Run:
        facts, outputs = self._facts, self._outputs
        return Run(
            format=FORMAT,
            environment=facts.environment if facts else Environment("unknown"),
            incomplete=self._off,
            selection=Selection(command="watch"),
            not_checked=tuple(self._not_checked()),
            advice=(_ADVICE,) if self._findings else (),
            cases=[tally.case(facts, group, outputs) for group, tally in tallies.items() if facts],
        )

    def _not_checked(self) -> Iterator[str]:
        facts, outputs = self._facts, self._outputs
        if not outputs.thorough:
            yield _ONLY_RERUNS if outputs.every else _NO_OUTPUTS
        if facts and not facts.engine and facts.graphs != "NONE":
            yield _NO_PROMISE
        for site in facts.other_graphs if facts else ():
            yield f"the graphs captured at {site}, but for dangling pointers"
        if not outputs.thorough:  # Its client sums those of all workers up.
            yield from describe_skips(+self._skipped.copy())

    def _write_progress(self, tallies: Collection[Tally]) -> None:
        if self._progress and self._facts:
            compared = sum((tally.compared.copy() for tally in tallies), Counter[str]())
            seen = self._replayed.copy(), compared, +self._skipped.copy()
            self._progress.save(Report(self._facts, *seen, sum(each.steps for each in tallies)))

    def _write_scenarios(self) -> None:
        # The client of a thorough check takes the steps of whichever rank has a finding.
        if not ((facts := self._facts) and (facts.first_of_its_batch or self._outputs.thorough)):
            return
        named = {FIRST_FINDING: self._before_a_finding, "the last steps": self._latest.copy()}
        with contextlib.suppress(BadInput):  # Steps that no scenario can hold are no finding.
            made = (scenario_of(name, list(batches), facts) for name, batches in named.items())
            if scenarios := list(filter(None, made)):
                name = f"steps-rank{facts.rank}.toml" if facts.rank else "steps.toml"
                write_atomically(self._folder / name, stamped(name, scenarios))
