"""A run by itself: its counts, the backend x mode x batch grid, and what it leaves open."""

import itertools
from collections import Counter, defaultdict
from typing import get_args

from cgcheck.core.finding import CHECKS, Check
from cgcheck.core.known import EXCUSED
from cgcheck.core.spec import MODES
from cgcheck.core.step import BatchKind
from cgcheck.core.text import counted, without_numbers
from cgcheck.planning.selection import Changed
from cgcheck.report.support import support_table
from cgcheck.report.table import Cell, Column, Note, Table
from cgcheck.results.run import VERDICTS, Run, Verdict
from cgcheck.results.unchecked import refusing_backends

EMULATION_NOTE = "This run is emulated on the CPU. Gate a merge on a GPU."
GRID = "grid"
_LEGEND = (
    "A bare number counts passing cases, and - is a batch kind that the backend does not claim."
)
_WORST_FIRST: tuple[Verdict, ...] = ("fail", "error", "known", "pass", "unsupported")


def headline(run: Run) -> str:
    counts = run.count()
    verdicts = ", ".join(f"{counts[v]:,} {v}" for v in VERDICTS if counts[v]) or "none has run"
    return f"{counted(len(run.cases), 'case')}: {verdicts}"


def tables(run: Run) -> dict[str, Table]:
    """Those that have any rows, by name. The grid leads a report, and the others end it."""
    every = {GRID: _grid(run), "support": support_table(run), "checks": _checks(run)}
    every |= {"waivers": _waivers(run), "bugs": _known_bugs(run)}
    if run.selection.command != "run":  # One deployment verifies no claim of a backend.
        del every["support"]
    return {name: table for name, table in every.items() if table.rows}


def _grid(run: Run) -> Table:
    counts: defaultdict[tuple[str, str, str], Counter[Verdict]] = defaultdict(Counter)
    for case in run.cases:
        counts[case.backend.strip().upper(), case.mode, case.batch][case.verdict] += 1
    used = {key[1:] for key in counts}
    kinds = [kind for kind in itertools.product(MODES, get_args(BatchKind)) if kind in used]

    def cell(backend: str, mode: str, batch: str) -> Cell:
        verdicts = counts[backend, mode, batch]
        if not (worst := next((v for v in _WORST_FIRST if verdicts[v]), None)):
            return Cell("")
        parts = [str(verdicts["pass"])] if verdicts["pass"] else []
        parts += [f"{verdicts[v]} {v}" for v in ("known", "error", "fail") if verdicts[v]]
        text = " + ".join(parts) or "-"
        return Cell(text, worst, {"backend": backend, "mode": mode, "batch": batch})

    backends = sorted({key[0] for key in counts})
    return Table(
        [Column("backend"), *(Column(batch, numeric=True, group=mode) for mode, batch in kinds)],
        [[Cell(backend), *(cell(backend, *kind) for kind in kinds)] for backend in backends],
        [Note(_LEGEND)],
    )


def _checks(run: Run) -> Table:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in run.cases:
        if case.checks and case.verdict != "unsupported":
            counts[case.backend.strip().upper()].update(["cases", *case.checks])
    names = "cases", *CHECKS
    return Table(
        [Column("checks that ran"), *(Column(name, numeric=True) for name in names)],
        [[Cell(b), *(Cell(f"{counts[b][name]:,}") for name in names)] for b in sorted(counts)],
    )


def _waivers(run: Run) -> Table:
    """Of the passing cases. Reasons that differ only in their numbers are counted together."""
    exact = Counter(pair for c in run.cases if c.verdict == "pass" for pair in c.waived.items())
    counts: Counter[tuple[str, Check]] = Counter()
    first: dict[str, str] = {}
    for (check, reason), count in exact.items():
        counts[first.setdefault(without_numbers(reason), reason), check] += count
    checks: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for (reason, check), count in counts.most_common():
        checks[reason, count].append(check)
    return Table(
        [Column("waived checks"), Column("passing cases", numeric=True), Column("reason")],
        [[Cell(", ".join(each)), Cell(f"{n:,}"), Cell(why)] for (why, n), each in checks.items()],
    )


def _known_bugs(run: Run) -> Table:
    met = Counter((bug.name, bug.outcome) for case in run.cases for bug in case.bugs)
    names = sorted({name for name, outcome in met if outcome in EXCUSED})
    headings = "cases proved by its patch", "by its signature"
    return Table(
        [Column("known bug"), *(Column(heading, numeric=True) for heading in headings)],
        [[Cell(name), *(Cell(f"{met[name, way]:,}") for way in EXCUSED)] for name in names],
    )


def _seem_fixed(run: Run) -> list[str]:
    """The known bugs that should have shown, and that no case has."""
    met = {(bug.name, bug.outcome) for case in run.cases for bug in case.bugs}
    shown = {name for name, outcome in met if outcome in (*EXCUSED, "partly")}
    return sorted({name for name, outcome in met if outcome == "seems fixed"} - shown)


def notes(run: Run) -> list[str]:
    lines = []
    if run.environment.emulated:
        lines.append(EMULATION_NOTE)
    if part := run.selection.describe():
        lines.append(f"Selection: {part}.")
    lines += [f"--changed: {why}." for why in (run.selection.changed or Changed("")).why]
    if run.selection.model:
        lines.append(f"The model has random weights. Shrunk: {'; '.join(run.shrunk) or 'nothing'}.")
    if causes := [engine.no_reference for engine in run.engines if engine.no_reference]:
        lines.append(
            f"Transformers did not judge {counted(len(causes), 'engine')}: "
            f"{'; '.join(dict.fromkeys(causes))}. The solo truth did, which cannot see what is "
            "wrong in a plain prefill."
        )
    hazards = sum(any(finding.hazard for finding in case.findings) for case in run.cases)
    if hazards:
        effect = "" if run.strict else "; --strict fails them"
        lines.append(f"Hazards in {counted(hazards, 'case')}{effect}.")
    lines += [f"The known bug {name} seems fixed in this vLLM." for name in _seem_fixed(run)]
    lines += [f"{name} refused every setup: {why}" for name, why in refusing_backends(run).items()]
    lines += [f"Unused known failure: {flag}." for flag in run.unused_known_failures]
    # Whoever has picked a few cases knows that the rest have not run.
    picked = run.selection.backends or run.selection.engines or run.selection.changed
    if run.backends_not_run and not picked:
        others = counted(len(run.backends_not_run), "other registered backend")
        lines.append(f"Not run: {others}; results.json says why.")
    if run.not_checked:
        lines.append(f"Not checked: {'; '.join(run.not_checked)}.")
    return [*lines, *run.advice]
