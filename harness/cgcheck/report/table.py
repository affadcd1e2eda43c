"""A table, in the terms that the terminal, Markdown and HTML share."""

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


class Note(NamedTuple):
    text: str
    failure: str = ""
    """The id of a failing case that it is about."""


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[Note] = ()


def text_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    return Table(list(map(Column, headings)), [list(map(Cell, row)) for row in rows])
