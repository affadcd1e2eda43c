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
    """The baseline's errors in the same cases are drawn against this run's tolerances."""
    tolerances = {engine.id: engine.tolerance for engine in run.engines}
    before = _errors(old) if old else {}
    shares: defaultdict[tuple[str, bool], list[float]] = defaultdict(list)
    for case in run.cases:
        allowed = case.tolerance or tolerances.get(case.engine, 0)
        if case.verdict == "pass" and case.error is not None and allowed > 0:
            backend = case.backend.strip().upper()
            shares[backend, False].append(case.error / allowed)
            if (earlier := before.get(case.key)) is not None:
                shares[backend, True].append(earlier / allowed)
    rows = [
        [Cell(backend), Cell("baseline" if earlier else "this run"), *_cells(own)]
        for (backend, earlier), own in sorted(shares.items())
        if own
    ]
    columns = Column("backend"), Column("run"), Column("median", True), Column("worst", True)
    plot = Column("0%".ljust(_WIDTH - 2) + "100%")
    return Table([*columns, plot], rows, [Note(_LEGEND)], "Errors against the tolerance")


def _errors(run: Run) -> dict[str, float]:
    return {c.key: c.error for c in run.cases if c.verdict == "pass" and c.error is not None}


def _cells(shares: list[float]) -> Iterator[Cell]:
    median, worst = statistics.median(shares), max(shares)
    yield from (Cell(f"{share:.0%}") for share in (median, worst))
    low, high = (min(max(share, 0), 1) for share in (median, worst))
    drawn = ("#" * round(_WIDTH * low)).ljust(round(_WIDTH * high), "=").ljust(_WIDTH, ".")
    yield Cell(f"[{drawn}]", bar=(low, high))
