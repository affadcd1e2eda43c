"""The grid: each backend's cases by kind of batch, mode and padding."""

from typing import get_args

from cgcheck.core.spec import MODES
from cgcheck.core.step import BatchKind
from cgcheck.report.table import Cell, Column, Note, Table
from cgcheck.results.grid import Grid, Place, grids
from cgcheck.results.run import Run, Verdict

_WORST_FIRST: tuple[Verdict, ...] = ("fail", "error", "known", "pass")
_LEGEND = (
    "A bare number counts passing cases, by their last step. The backend does not claim a cell "
    "with -. The gate fails if a cell of decodes or mixed batches is EMPTY."
)


def grid_table(run: Run) -> Table:
    """A run of a few cases shows only their rows and columns."""
    whole = run.selection.command == "run" and not run.selection.narrows_backends
    every = grids(run)
    due = {name: grid.empty if whole else [] for name, grid in every.items()}
    shown = {name: [*grid.verdicts, *due[name]] for name, grid in every.items()}
    used = {(place.mode, place.padded) for places in shown.values() for place in places}
    columns = [(mode, pads) for mode in MODES for pads in (False, True) if (mode, pads) in used]
    rows = []
    for backend, grid in every.items():
        for batch in get_args(BatchKind):
            if any(place.batch == batch for place in shown[backend]):
                places = (Place(mode, batch, padded) for mode, padded in columns)
                cells = (_cell(backend, grid, p, p in due[backend]) for p in places)
                rows.append([Cell(backend), Cell(batch), *cells])
    headings = (Column("padded" if pads else "unpadded", True, mode) for mode, pads in columns)
    return Table([Column("backend"), Column("batch"), *headings], rows, [Note(_LEGEND)], "The grid")


def _cell(backend: str, grid: Grid, place: Place, due: bool) -> Cell:
    if not (verdicts := grid.verdicts.get(place)):
        if due:
            return Cell("EMPTY", "error")
        return Cell("empty") if grid.allows(place) else Cell("-", "unsupported")
    parts = [str(verdicts["pass"])] if verdicts["pass"] else []
    parts += [f"{verdicts[v]} {v}" for v in ("known", "error", "fail") if verdicts[v]]
    filters = {"backend": backend, "mode": place.mode, "batch": place.batch}
    worst = next(verdict for verdict in _WORST_FIRST if verdicts[verdict])
    return Cell(" + ".join(parts), worst, filters | {"padded": str(place.padded).lower()})
