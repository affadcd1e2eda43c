"""A run by itself: its counts, its tables, and what it leaves open."""

from collections import Counter, defaultdict

from cgcheck.bugs.records import workarounds
from cgcheck.core.finding import CHECKS, Check
from cgcheck.core.known import EXCUSED
from cgcheck.core.overrides import OVERRIDES
from cgcheck.core.text import counted, without_numbers
from cgcheck.planning.selection import Changed
from cgcheck.report.addresses import address_counts, address_table
from cgcheck.report.coverage import short_name, unchecked_new_code
from cgcheck.report.errors import error_table
from cgcheck.report.grid import grid_table
from cgcheck.report.support import support_table
from cgcheck.report.table import Cell, Column, Note, Table
from cgcheck.results.run import VERDICTS, Run
from cgcheck.results.unchecked import refusing_backends

EMULATION_NOTE = "This run is emulated on the CPU. Gate a merge on a GPU."
GRID = "grid"
FIELDS = "fields"


def headline(run: Run) -> str:
    counts = run.count()
    verdicts = ", ".join(f"{counts[v]:,} {v}" for v in VERDICTS if counts[v]) or "none has run"
    return f"{counted(len(run.cases), 'case')}: {verdicts}"


def tables(run: Run) -> dict[str, Table]:
    """Those that end every run and have any rows, by name. The grid leads a report."""
    every = {GRID: grid_table(run), "support": support_table(run), "checks": _checks(run)}
    every |= {"waivers": _waivers(run), "bugs": _known_bugs(run)}
    if run.selection.command != "run":  # One deployment verifies no claim of a backend.
        del every["support"]
    return {name: table for name, table in every.items() if table.rows}


def report_tables(run: Run, old: Run | None) -> dict[str, Table]:
    """A report has more."""
    more = {"errors": error_table(run, old), "addresses": address_counts(run)}
    more |= {FIELDS: address_table(run), "overrides": _overrides(run)}
    return tables(run) | {name: table for name, table in more.items() if table.rows}


def _checks(run: Run) -> Table:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (backend, verdict, checks), count in run.tally("backend", "verdict", "checks").items():
        if checks and verdict != "unsupported":
            counts[backend.strip().upper()].update(dict.fromkeys(["cases", *checks], count))
    names = "cases", *CHECKS
    return Table(
        [Column("checks that ran"), *(Column(name, numeric=True) for name in names)],
        [[Cell(b), *(Cell(f"{counts[b][name]:,}") for name in names)] for b in sorted(counts)],
        title="The cases that each check ran on",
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
        title="Waived checks",
    )


def _known_bugs(run: Run) -> Table:
    met = Counter((bug.name, bug.outcome) for case in run.cases for bug in case.bugs)
    names = sorted({name for name, outcome in met if outcome in EXCUSED})
    advice = workarounds() if names else {}
    counts = (Column(heading, numeric=True) for heading in ("proved", "by signature"))
    rows = [
        [Cell(n), *(Cell(f"{met[n, way]:,}") for way in EXCUSED), Cell(advice.get(n, ""))]
        for n in names
    ]
    note = Note("A case is proved to be a known bug's if it passes with the bug's fix.patch.")
    return Table([Column("known bug"), *counts, Column("workaround")], rows, [note], "Known bugs")


def _overrides(run: Run) -> Table:
    """Settings with one reason, on as many engines, share a row."""
    counts = Counter(name for engine in run.engines for name in engine.overrides)
    alike: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for name, count in counts.most_common():
        alike[count, OVERRIDES[name].why if name in OVERRIDES else ""].append(name)
    return Table(
        [Column("not as in vllm serve"), Column("engines", numeric=True), Column("reason")],
        [[Cell(", ".join(each)), Cell(f"{n:,}"), Cell(why)] for (n, why), each in alike.items()],
        title="Overrides",
    )


def _seem_fixed(run: Run) -> list[str]:
    """The known bugs that should have shown, and that no case has."""
    met = {(bug.name, bug.outcome) for case in run.cases for bug in case.bugs}
    shown = {name for name, outcome in met if outcome in (*EXCUSED, "partly")}
    return sorted({name for name, outcome in met if outcome == "seems fixed"} - shown)


def _architectures(run: Run) -> str:
    judged = (case for case in run.cases if case.verdict in ("pass", "known", "fail"))
    names = {case.engine.partition("/")[2].partition("/")[0].partition("+")[0] for case in judged}
    text = f"{counted(len(names), 'architecture')} got a verdict."
    others = len(run.architectures_not_run)
    return f"{text} {others:,} more cannot run; results.json says why." if others else text


def notes(run: Run) -> list[str]:
    lines = []
    if run.environment.emulated:
        lines.append(EMULATION_NOTE)
    if part := run.selection.describe():
        lines.append(f"Selection: {part}.")
    if run.resumed:
        lines.append(f"--resume: an earlier run checked {counted(len(run.resumed), 'engine')}.")
    lines += [f"--changed: {why}." for why in (run.selection.changed or Changed("")).why]
    if run.selection.model:
        lines.append(f"The model has random weights. Shrunk: {'; '.join(run.shrunk) or 'nothing'}.")
    if causes := [engine.no_reference for engine in run.engines if engine.no_reference]:
        lines.append(
            f"Transformers did not judge {counted(len(causes), 'engine')}: "
            f"{'; '.join(dict.fromkeys(causes))}. The solo truth did, which cannot see what is "
            "wrong in a plain prefill."
        )
    if changed := {name for engine in run.engines for name in engine.overrides}:
        settings = counted(len(changed), "setting")
        lines.append(f"cgcheck has changed {settings} of vLLM's; `cgcheck report` lists them.")
    found = (case.findings for case in run.cases if case.findings)
    hazards = sum(any(finding.hazard for finding in findings) for findings in found)
    if hazards:
        effect = "" if run.strict else "; --strict fails them"
        lines.append(f"Hazards in {counted(hazards, 'case')}{effect}.")
    lines += [f"The known bug {name} seems fixed in this vLLM." for name in _seem_fixed(run)]
    lines += [f"{name} refused every setup: {why}" for name, why in refusing_backends(run).items()]
    lines += [f"Unused known failure: {flag}." for flag in run.unused_known_failures]
    if new := ", ".join(map(short_name, unchecked_new_code(run))):
        lines.append(f"Unchecked, and new to cgcheck: {new}. See `cgcheck backends --coverage`.")
    # Whoever has picked a few cases knows that the rest have not run.
    picked = run.selection.backends or run.selection.engines or run.selection.changed
    if run.backends_not_run and not picked:
        others = counted(len(run.backends_not_run), "other registered backend")
        lines.append(f"Not run: {others}; results.json says why.")
    if run.selection.profile == "architectures":
        lines.append(_architectures(run))
    if run.not_checked:
        lines.append(f"Not checked: {'; '.join(run.not_checked)}.")
    return [*lines, *run.advice]
