"""A table, in the terms that the terminal, Markdown and HTML share."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cgcheck.results.run import Verdict


class Column(NamedTuple):
    heading: str
    numeric: bool = False
    group: str = ""
    """A heading that it shares with its neighbours."""


class Cell(NamedTuple):
    text: str
    verdict: Verdict | None = None
    cases: Mapping[str, str] = {}
    """The values of the page's filters that list its cases."""
    bar: tuple[float, float] | None = None
    """Two shares of 1, the smaller first, which its text draws in characters."""


class Note(NamedTuple):
    text: str
    failure: str = ""
    """The id of a failing case that it is about."""


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[Note] = ()
    title: str = ""

    @property
    def by_first_cell(self) -> dict[str, list[Sequence[Cell]]]:
        """The rest of each row."""
        groups = itertools.groupby(self.rows, lambda row: row[0].text)
        return {name: [row[1:] for row in rows] for name, rows in groups}

    def without_repeats(self) -> "Table":
        """A first cell is blank if the row above has the same."""
        groups = self.by_first_cell.items()
        rows = [[Cell("" if n else name), *r] for name, own in groups for n, r in enumerate(own)]
        return self._replace(rows=rows)


def text_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    return Table(list(map(Column, headings)), [list(map(Cell, row)) for row in rows])
