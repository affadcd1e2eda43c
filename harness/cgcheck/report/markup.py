"""Pieces of Markdown in which a user's text stays text."""

import re

from cgcheck.core.text import printable
from cgcheck.report.table import Cell, Table

_LONGEST_LINE = 1500


def shortened(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} [cut short]"


def plain(text: str) -> str:
    """An underscore inside a word is no markup, and backends' names are full of them."""
    markup = r"[\\`*\[\]<>&|~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(markup, r"\\\g<0>", shortened(printable(text)))


def code(text: str) -> str:
    text = shortened(printable(text))
    ticks = _backticks(text, 1)
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def fenced(text: str, language: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def markdown_table(table: Table) -> str:
    """Without its notes."""
    lines = [
        [plain(f"{column.group} {column.heading}".strip()) for column in table.columns],
        ["--:" if column.numeric else "---" for column in table.columns],
        *([_cell(cell) for cell in row] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(cell: Cell) -> str:
    text = code(cell.text) if cell.bar else plain(cell.text)
    return f"**{text}**" if cell.verdict in ("fail", "error", "known") else text


def _backticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
