"""Whether each metadata field has kept its `data_ptr` from capture to replay."""

from collections import defaultdict

from cgcheck.core.evidence import RUNNER
from cgcheck.report.table import Cell, Column, Note, Table
from cgcheck.results.engine_records import most_telling
from cgcheck.results.run import Address, Run

_LEGEND = (
    "A field that moves does harm only if a graph reads it. Attention runs outside a piecewise "
    "graph, so its metadata may move there. pointers.jsonl has every step."
)


def address_counts(run: Run) -> Table:
    rows = []
    for backend, fields in _by_backend(run).items():
        moved = [each for each in fields if not each.stable]
        read = sum(each.read for each in fields if each.stable)
        counts = len(fields), read, len(fields) - len(moved) - read, sum(not m.read for m in moved)
        harmful = ", ".join(_name(each) for each in moved if each.read)
        last = Cell(harmful, "known") if harmful else Cell("none")
        rows.append([Cell(backend), *(Cell(str(count)) for count in counts), last])
    numbers = "fields", "stable, read", "stable, unread", "moves, unread"
    columns = [Column("backend"), *(Column(n, True) for n in numbers), Column("moves, and is read")]
    return Table(columns, rows, [Note(_LEGEND)], "data_ptr stability")


def address_table(run: Run) -> Table:
    """Each field in its most telling replay, on any of the backend's engines."""
    rows = [
        [
            *map(Cell, (backend, _name(each), each.mode, each.captured, each.replayed)),
            Cell("yes") if each.stable else Cell("no", "known" if each.read else None),
            Cell("yes" if each.read else "no"),
        ]
        for backend, fields in _by_backend(run).items()
        for each in fields
    ]
    headings = "backend", "field", "graph", "at capture", "at replay", "stable", "read"
    return Table(list(map(Column, headings)), rows, (), "data_ptr of each metadata field")


def _by_backend(run: Run) -> dict[str, tuple[Address, ...]]:
    """The runner's own inputs are the same for all, so they show only if they move."""
    found: defaultdict[str, list[Address]] = defaultdict(list)
    for engine in run.engines:
        found[engine.backend] += (a for a in engine.addresses if a.layer != RUNNER or not a.stable)
    return {name: most_telling(found[name]) for name in sorted(found) if found[name]}


def _name(address: Address) -> str:
    return f"runner.{address.field}" if address.layer == RUNNER else address.field
