"""Sums a worker's steps up as cases: one for each mode and kind of batch, padded and unpadded."""

import dataclasses
from collections import Counter

from cgcheck.core.finding import CHECKS, Check, Finding
from cgcheck.core.known import BugMet
from cgcheck.core.live import Comparison, LiveBatch, LiveFacts, Outputs
from cgcheck.core.spec import Mode
from cgcheck.core.step import BatchKind
from cgcheck.core.text import counted
from cgcheck.results.engine_records import rounded
from cgcheck.results.run import Case

Group = tuple[Mode, BatchKind, bool]


def group_of(batch: LiveBatch) -> Group:
    requests = len(batch.names)
    kind: BatchKind = "mixed"
    if not batch.prompts:
        kind = "speculative" if batch.tokens > requests > 0 else "decode"
    elif batch.prompts == requests:
        kind = "prefill"
    return batch.dispatched, kind, batch.padded_tokens > batch.tokens


def describe_skips(skipped: Counter[str]) -> list[str]:
    return [f"{counted(count, 'rerun')}, skipped as {why}" for why, count in skipped.items()]


@dataclasses.dataclass
class Tally:
    steps: int = 0
    compared: Counter[str] = dataclasses.field(default_factory=Counter)
    """By truth, or `drafter`."""
    closest: Comparison | None = None
    findings: tuple[Finding, ...] = ()
    bugs: tuple[BugMet, ...] = ()

    def add(self, comparison: Comparison) -> None:
        self.compared[comparison.truth if comparison.role == "target" else "drafter"] += 1
        if comparison.role == "target":
            self.closest = max(comparison, self.closest or comparison, key=_share)

    def case(self, facts: LiveFacts, group: Group, outputs: Outputs) -> Case:
        mode, kind, padded = group
        worker = "real" if outputs.thorough else "watched"
        worker += "" if facts.rank is None else f"+rank{facts.rank}"
        name = f"{facts.backend}/{worker}/{facts.graphs}/{mode}-{'padded-' if padded else ''}{kind}"
        waived = self._waived(mode, outputs)
        return Case(
            *(name, facts.backend, mode, kind, padded),
            "fail" if self.findings else "pass",
            self.findings,
            error=rounded(self.closest.worst.error) if self.closest else None,
            checks=tuple(check for check in CHECKS if check not in waived),
            steps=self.steps,
            reruns=self.compared["graph"],
            waived=waived,
            bugs=self.bugs,
            tolerance=(self.closest and rounded(self.closest.allowed)) or None,
        )

    def _waived(self, mode: Mode, outputs: Outputs) -> dict[Check, str]:
        live = "mode", "addresses", *(["bits"] if outputs.every else [])
        waived = {check: "it takes a driven engine" for check in CHECKS if check not in live}
        if outputs.every and (reruns := self.compared["graph"]) < self.steps:
            waived["bits"] = f"{reruns:,} of its {counted(self.steps, 'step')} were rerun"
        if outputs.thorough:
            waived["solo"] = "only sampled requests are run alone"
        if mode == "eager":
            waived["addresses"] = waived["bits"] = "no graph ran"
        return waived


def _share(comparison: Comparison) -> float:
    return comparison.worst.error / (comparison.allowed or 1)
