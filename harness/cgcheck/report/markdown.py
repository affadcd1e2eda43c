"""The report for a GitHub step summary, a pull-request comment or a Buildkite annotation."""

import html
from collections.abc import Iterable

from cgcheck.core.text import printable
from cgcheck.report import summary
from cgcheck.report.content import Group, Report
from cgcheck.report.markup import code, fenced, markdown_table, plain, shortened
from cgcheck.report.table import Table
from cgcheck.results.run import Run

MAX_BYTES = 60_000
"""GitHub's comments take 65,536 characters, and summaries and annotations 1 MiB."""
_GROUPS_A_SECTION = 20
_MOST_ROWS = 160
_LEFT_OUT = "_The rest did not fit. The HTML report has everything._"


def render_markdown(report: Report) -> str:
    blocks = [f"## cgcheck: {plain(report.outcome)}"]
    blocks += [f"> **Warning:** {plain(warning)}" for warning in report.warnings]
    tables = dict(report.tables)
    fields = tables.pop(summary.FIELDS, None)
    if grid := tables.pop(summary.GRID, None):
        blocks += _within(_table(grid), MAX_BYTES // 4)
    ending = _within(_summary(report.run, tables.values()), MAX_BYTES // 3)
    for section in report.sections:
        blocks.append(f"### {section.topic} ({section.size:,})")
        blocks += map(_group, section.groups[:_GROUPS_A_SECTION])
        if rest := sum(len(group.changes) for group in section.groups[_GROUPS_A_SECTION:]):
            blocks.append(f"_And {rest:,} more, which the HTML report lists._")
    blocks = [*_within(blocks, MAX_BYTES - sum(map(_size, ending))), *ending]
    if fields and (room := MAX_BYTES - sum(map(_size, blocks))) > _size(_LEFT_OUT):
        blocks += _within(_fields(fields), room)
    return "\n\n".join(blocks) + "\n"


def _fields(table: Table) -> list[str]:
    """Folded, a backend at a time, and without spaces, so that the whole gate fits."""
    blocks = [f"#### {plain(table.title)}"]
    for backend, rows in table.by_first_cell.items():
        own = markdown_table(Table(table.columns[1:], rows)).replace(" | ", "|")
        blocks.append(
            f"<details><summary>{html.escape(printable(backend))}</summary>\n\n{own}\n\n</details>"
        )
    return blocks


def _within(blocks: list[str], room: int) -> list[str]:
    room -= _size(_LEFT_OUT)
    for index, block in enumerate(blocks):
        if (room := room - _size(block)) < 0:
            return [*blocks[:index], _LEFT_OUT]
    return blocks


def _size(block: str) -> int:
    return len(block.encode()) + 2


def _group(group: Group) -> str:
    if not group.details:
        return f"- {code(group.title)}"
    details = "\n".join(map(shortened, group.details.splitlines()))
    return f"{code(group.title)}\n\n{fenced(details, 'text')}"


def _summary(run: Run, tables: Iterable[Table]) -> list[str]:
    blocks = ["### This run", plain(f"{summary.headline(run)} ({run.environment.text})")]
    blocks += [block for table in tables for block in _table(table)]
    return [*blocks, *map(plain, summary.notes(run))]


def _table(table: Table) -> list[str]:
    rows = table.without_repeats().rows[:_MOST_ROWS]
    blocks = [f"#### {plain(table.title)}", markdown_table(table._replace(rows=rows))]
    blocks += [_LEFT_OUT] if len(table.rows) > _MOST_ROWS else []
    for text, failure in table.notes[:_MOST_ROWS]:
        blocks.append(f"**{plain(text)}**" if failure else plain(text))
    return blocks
