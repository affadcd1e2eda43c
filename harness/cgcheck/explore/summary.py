"""What an exploration prints at its end."""

from collections.abc import Iterable

from cgcheck.core.spec import MODES
from cgcheck.core.survey import Environment
from cgcheck.core.text import abridged, counted, printable
from cgcheck.explore.combining import PairTally
from cgcheck.explore.coverage import Coverage
from cgcheck.explore.pair_record import Refusal
from cgcheck.explore.search import Search
from cgcheck.explore.trials import ERROR
from cgcheck.report.summary import EMULATION_NOTE
from cgcheck.report.table import Cell, Column, Table
from cgcheck.report.terminal import table_lines


def tally(search: Search) -> str:
    errors = sum(report.symptom.kind == ERROR for report in search.reports)
    coverage, findings = search.coverage, len(search.reports) - errors
    counts = [search.finished_rounds, coverage.scenarios.total(), coverage.steps, findings]
    nouns = "round", "scenario", "step", "finding", "error"
    return ", ".join(map(counted, counts + ([errors] if errors else []), nouns))


def progress(search: Search) -> str:
    """Investigations add no steps, so the tally alone would seem to stand still."""
    waiting = search.unconcluded
    return tally(search) + (f"; {waiting} to confirm and shrink" if waiting else "")


def summary(search: Search, environment: Environment, with_edges: bool) -> str:
    coverage = search.coverage
    reports = sorted(search.reports, key=lambda report: report.round)
    edges = ["Steps with:", *(f"{n:9,}  {edge}" for edge, n in coverage.edges.items())]
    blocks = [_backends(coverage), "\n".join(edges) * with_edges] * bool(coverage.steps)
    blocks += [report.describe() for report in reports]
    notes = [f"{tally(search)} ({environment.text})"]
    if environment.emulated:
        notes.append(EMULATION_NOTE)
    if coverage.known:
        notes.append(f"Known failures in {counted(coverage.known, 'scenario')}.")
    notes += [
        f"Hazard: {name}, in {counted(count, 'scenario')}."
        for name, count in sorted(coverage.hazards.items())
    ]
    notes += [f"Unsupported: {refusal}" for refusal in sorted(coverage.refusals)]
    text = "\n\n".join([*filter(None, blocks), "\n".join(map(printable, notes))])
    return "\n".join(map(printable, text.split("\n")))


def pair_lines(pairs: PairTally, refusals: Iterable[Refusal]) -> str:
    whole = pairs.ran + len(pairs.left)
    share = 100 * pairs.ran // max(1, whole)
    lines = [f"Turned down: {' + '.join([r.base, *r.added])}: {r.why}" for r in sorted(refusals)]
    lines.append(
        f"Feature pairs: {pairs.ran:,} of {whole:,} have run ({share}%), "
        f"{pairs.new:,} of them first with this seed. The record is {pairs.record}."
    )
    if pairs.left:
        lines.append(f"Not yet run: {abridged(', '.join(map(' + '.join, pairs.left)), 300)}")
    return "\n".join(map(printable, lines))


def _backends(coverage: Coverage) -> str:
    headings = ["engines", "scenarios", *(f"{mode} steps" for mode in MODES)]
    rows = []
    for backend, modes in sorted(coverage.modes.items()):
        numbers = len(coverage.engines[backend]), coverage.scenarios[backend]
        counts = (*numbers, *(modes[mode] for mode in MODES))
        rows.append([Cell(backend), *(Cell(f"{count:,}") for count in counts)])
    columns = [Column("backend"), *(Column(heading, numeric=True) for heading in headings)]
    return "\n".join(table_lines(Table(columns, rows)))
