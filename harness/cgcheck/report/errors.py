"""A plot of how much of its tolerance each backend's errors take up, beside the baseline's."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from cgcheck.report.table import Cell, Column, Note, Table
from cgcheck.results.run import Run

_WIDTH = 25
_LEGEND = (
    "Each passing case's largest error, as a share of its tolerance. A bar is dark (#) up to the "
    "median and light (=) up to the worst, and ends at the tolerance."
)


def error_table(run: Run, old: Run | None) -> Table:
    """A baseline counts with the cases that have passed in both runs."""
    now, before = _shares(run), _shares(old) if old else {}
    rows = []
    for backend, shares in sorted(now.items()):
        rows.append([Cell(backend), Cell("this run"), *_cells(list(shares.values()))])
        if earlier := [share for key, share in before.get(backend, {}).items() if key in shares]:
            rows.append([Cell(backend), Cell("baseline"), *_cells(earlier)])
    columns = Column("backend"), Column("run"), Column("median", True), Column("worst", True)
    plot = Column("0%".ljust(_WIDTH - 2) + "100%")
    return Table([*columns, plot], rows, [Note(_LEGEND)], "Errors against the tolerance")


def _shares(run: Run) -> dict[str, dict[str, float]]:
    tolerances = {engine.id: engine.tolerance for engine in run.engines}
    found: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for case in run.cases:
        allowed = case.tolerance or tolerances.get(case.engine, 0)
        if case.verdict == "pass" and case.error is not None and allowed > 0:
            found[case.backend.strip().upper()][case.key] = case.error / allowed
    return found


def _cells(shares: list[float]) -> Iterator[Cell]:
    median, worst = statistics.median(shares), max(shares)
    yield from (Cell(f"{share:.0%}") for share in (median, worst))
    low, high = (min(max(share, 0), 1) for share in (median, worst))
    drawn = ("#" * round(_WIDTH * low)).ljust(round(_WIDTH * high), "=").ljust(_WIDTH, ".")
    yield Cell(f"[{drawn}]", bar=(low, high))
