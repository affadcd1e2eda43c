"""The report for a terminal."""

import itertools
import os
import textwrap
from collections.abc import Iterable
from typing import TextIO

from cgcheck.core.errors import Status
from cgcheck.core.survey import Survey
from cgcheck.core.text import printable
from cgcheck.report import summary
from cgcheck.report.content import Report
from cgcheck.report.table import Cell, Note, Table, text_table
from cgcheck.results.run import Run

_GROUPS_A_SECTION = 10
_WIDTH, _TABLE_WIDTH, _NARROWEST = 100, 120, 28
_STYLES = {"fail": "1;31", "error": "1;31", "known": "33", "pass": "32", "bold": "1"}


def takes_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def render_terminal(report: Report, colour: bool, addresses: bool = False) -> str:
    """Each metadata field is listed with `addresses`, or if there is only one backend."""
    style = "pass" if report.status == Status.PASSED else "fail"
    lines = [_styled(printable(f"cgcheck: {report.outcome}"), style, colour)]
    lines += [f"Warning: {printable(warning)}" for warning in report.warnings]
    tables = dict(report.tables)
    if (fields := tables.get(summary.FIELDS)) and not addresses and len(fields.by_first_cell) > 1:
        del tables[summary.FIELDS]
        counts = tables["addresses"]
        more = Note("--addresses lists each field.")
        tables["addresses"] = counts._replace(notes=[*counts.notes, more])
    if grid := tables.pop(summary.GRID, None):
        lines += ["", *_with_notes(grid, colour)[:-1]]
    for section in report.sections:
        lines += ["", _styled(f"{section.topic} ({section.size:,})", "bold", colour)]
        for group in section.groups[:_GROUPS_A_SECTION]:
            lines.append(f"  {printable(group.title)}")
            lines += [f"    {line}" for line in group.details.splitlines()]
        if rest := sum(len(group.changes) for group in section.groups[_GROUPS_A_SECTION:]):
            lines.append(f"  and {rest:,} more, which the HTML report lists")
    return "\n".join([*lines, "", _ending(report.run, tables.values(), colour)])


def render_summary(run: Run, colour: bool) -> str:
    return _ending(run, summary.tables(run).values(), colour)


def _with_notes(table: Table, colour: bool) -> list[str]:
    lines = table_lines(_folded(table.without_repeats()), colour)
    for text, failure in table.notes:
        lines += (_styled(line, failure and "fail", colour) for line in wrapped(text))
    return [*lines, ""]


def _ending(run: Run, tables: Iterable[Table], colour: bool) -> str:
    lines = [line for table in tables for line in _with_notes(table, colour)]
    lines += [printable(f"{summary.headline(run)} ({run.environment.text})")]
    if run.incomplete:
        lines.append(_styled(printable(f"INCOMPLETE: {run.incomplete}"), "fail", colour))
    for note in summary.notes(run):
        lines += wrapped(note)
    return "\n".join(lines) + "\n"


def render_backends(survey: Survey) -> str:
    rows = []
    for backend in survey.backends:
        levels = dict.fromkeys(accepted.graph_support for accepted in backend.accepted)
        runs = f"no: {backend.reason}" if backend.reason else "yes"
        rows.append((backend.name, " or ".join(levels) or backend.declared or "unknown", runs))
    lines = table_lines(text_table(("BACKEND", "DECLARED GRAPH SUPPORT", "RUNS HERE"), rows))
    lines.append(printable(f"Device: {survey.environment.device}; vLLM {survey.environment.vllm}"))
    return "\n".join(lines) + "\n"


def render_coverage(tables: Iterable[Table], colour: bool) -> str:
    """Qualified names are too long for a column, so they stand below what they share."""
    lines = []
    for table in tables:
        lines.append(_styled(f"{table.columns[1].heading}S", "bold", colour))
        for cell, rows in itertools.groupby(table.rows, lambda row: row[0]):
            lines += (_styled(line, cell.verdict, colour) for line in wrapped(cell.text))
            lines += (f"    {printable(row[1].text)}" for row in rows)
        lines += [*(note.text for note in table.notes), ""]
    return "\n".join(lines)


def table_lines(table: Table, colour: bool = False) -> list[str]:
    """Without its notes."""
    rows = [[Cell(column.heading) for column in table.columns], *table.rows]
    groups, lines, margin = "", [""] * len(rows), 0
    for index, column in enumerate(table.columns):
        texts = [printable(row[index].text) for row in rows]
        width = max(map(len, texts))
        gap = "" if index == 0 else " " if column.group else "  "
        if index and column.group != table.columns[index - 1].group:
            gap = " | "
            groups = groups.ljust(margin) + gap + column.group
            if sum(other.group == column.group for other in table.columns) == 1:
                width = max(width, len(column.group))
        for number, text in enumerate(texts):
            padding = " " * (width - len(text))
            text = _styled(text, rows[number][index].verdict, colour)
            lines[number] += gap + (padding + text if column.numeric else text + padding)
        margin += len(gap) + width
    return [line.rstrip() for line in filter(None, [groups, *lines])]


def _folded(table: Table) -> Table:
    """Long texts go on below, so that the table fits a terminal."""
    rows = [[Cell(column.heading) for column in table.columns], *table.rows]
    widths = [
        max(len(printable(cell.text)) for cell in column) for column in zip(*rows, strict=True)
    ]
    while sum(widths) + 2 * len(widths) > _TABLE_WIDTH and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] = max(_NARROWEST, max(widths) * 9 // 10)
    folded = []
    for row in table.rows:
        parts = (_fold(cell.text, width) for cell, width in zip(row, widths, strict=True))
        for texts in itertools.zip_longest(*parts, fillvalue=""):
            folded.append([cell._replace(text=t) for cell, t in zip(row, texts, strict=True)])
    return table._replace(rows=folded)


def _fold(text: str, width: int) -> list[str]:
    text = printable(text)
    return (
        [text]
        if len(text) <= width
        else textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
    )


def wrapped(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _styled(text: str, style: str | None, colour: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and style in _STYLES else text
