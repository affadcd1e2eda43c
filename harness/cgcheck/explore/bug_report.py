"""One finding, and its two files, which hold its best repeat from the first sighting on."""

import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from cgcheck.core.files import write_atomically
from cgcheck.core.text import command, counted
from cgcheck.explore.issue_text import issue_text
from cgcheck.explore.minimize import size_of
from cgcheck.explore.trials import Symptom, Trial
from cgcheck.planning.plan import Plan
from cgcheck.report.failure import describe_failure
from cgcheck.results.folder import new_finding_file
from cgcheck.scenarios.file import scenario_file

State = Literal["seen", "confirmed", "shrunk", "not confirmed"]
_MEANINGS: dict[State, str] = {
    "seen": "It was seen once, and not tried in a fresh engine.",
    "confirmed": "A fresh engine shows it. A smaller scenario may do so too.",
    "shrunk": "A fresh engine shows it, and none of the smaller scenarios that were tried does.",
    "not confirmed": "A fresh engine did not show it again, so it may be a race or depend on "
    "uninitialised memory.",
}


class BugReport:
    trial: Trial

    def __init__(
        self, plan: Plan, folder: Path, origin: str, say: Callable[[str], None], symptom: Symptom
    ) -> None:
        self._plan, self._origin, self._say = plan, origin, say
        self.symptom = symptom
        self.file = new_finding_file(folder, re.sub(r"[^\w-]", "_", "-".join(symptom[:2]).lower()))
        self.state: State = "seen"
        self.concluded = False
        self.round: float = math.inf
        self.engines: Counter[str] = Counter()
        self._news = ""

    def sighted(self, number: int, trial: Trial) -> None:
        self.engines[trial.variant.base.id] += 1
        if number < self.round:
            self.round, self.trial = number, trial
            self._save()

    def absorb(self, other: "BugReport") -> None:
        self.engines += other.engines
        other.file.unlink(missing_ok=True)
        other.file.with_suffix(".md").unlink(missing_ok=True)

    def confirmed(self, trial: Trial) -> None:
        self.trial, self.state = trial, "confirmed"
        self._save()

    def conclude(self, state: State) -> None:
        self.state, self.concluded = state, True
        self._save()

    @property
    def size(self) -> str:
        steps, requests, tokens, *_ = size_of(self.trial.scenario)
        parts = counted(steps, "step"), counted(requests, "request"), counted(tokens, "token")
        earlier = len(self.trial.history) - 1
        return ", ".join(parts) + (f", after {counted(earlier, 'scenario')}" if earlier else "")

    def describe(self) -> str:
        case = replace(self.trial.case, repeat=self._repeat(str(self.file)))
        seen = (
            f"Seen {counted(self.engines.total(), 'time')}, on {', '.join(sorted(self.engines))}."
        )
        lines = [describe_failure(case, most_findings=4), f"{self.size}. {_MEANINGS[self.state]}"]
        return "\n".join([*lines, seen, f"Report: {self.file.with_suffix('.md')}"])

    def _repeat(self, file: str) -> tuple[str, ...]:
        """The file names the setup."""
        spec = self.trial.variant.spec
        engine = "--backend", spec.backend, "--engine", spec.graphs
        return *engine, f"--scenarios={file}", *self._plan.repeat_options

    def _save(self) -> None:
        variant, history, name = self.trial.variant, self.trial.history, self.file.stem
        names = [*(f"before {name} {number}" for number in range(1, len(history))), name]
        about = f"{self.symptom.kind} on {variant.base.id}. {_MEANINGS[self.state]}"
        scenarios = [
            replace(variant.pinned(each), name=title, about=about if title == name else "")
            for each, title in zip(history, names, strict=True)
        ]
        text = scenario_file(scenarios)
        write_atomically(self.file, text.encode())
        environment = self._plan.host.survey.environment
        origin = f"{self._origin} {_MEANINGS[self.state]}"
        repeat = self.file.name, text, command(self._repeat(self.file.name))
        report = issue_text(self.trial, self.symptom.kind, environment, origin, repeat)
        write_atomically(self.file.with_suffix(".md"), report.encode())
        what = f"{self.symptom.kind} on {variant.base.id} ({self.size})"
        news = f"{self.state}: {what}, in {self.file.name}"
        if news != self._news:
            self._say(news)
        self._news = news
