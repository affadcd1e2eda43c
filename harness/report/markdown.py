"""The report for a GitHub step summary, a pull-request comment or a Buildkite annotation."""

import re

from harness.report import summary
from harness.report.content import Group, Report
from harness.report.support import HEADINGS, graph_support
from harness.report.text import printable
from harness.results.run import Run

MAX_BYTES = 60_000
"""GitHub's comments take 65,536 characters, and summaries and annotations 1 MiB."""
_GROUPS_A_SECTION = 20
_MOST_ROWS = 60
_LONGEST_LINE = 1500
_LEFT_OUT = "_The rest did not fit. The HTML report has everything._"


def render_markdown(report: Report) -> str:
    blocks = [f"## cgcheck: {_text(report.outcome)}"]
    blocks += [f"> **Warning:** {_text(warning)}" for warning in report.warnings]
    ending = _within(_summary(report.run), MAX_BYTES // 2)
    for section in report.sections:
        blocks.append(f"### {section.topic} ({section.size:,})")
        blocks += map(_group, section.groups[:_GROUPS_A_SECTION])
        if rest := sum(len(group.changes) for group in section.groups[_GROUPS_A_SECTION:]):
            blocks.append(f"_And {rest:,} more, which the HTML report lists._")
    return "\n\n".join([*_within(blocks, MAX_BYTES - sum(map(_size, ending))), *ending]) + "\n"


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
        return f"- {_code(group.title)}"
    details = "\n".join(map(_shortened, group.details.splitlines()))
    fence = _backticks(details, 3)
    return f"{_code(group.title)}\n\n{fence}text\n{details}\n{fence}"


def _summary(run: Run) -> list[str]:
    blocks = ["### This run", _text(f"{summary.headline(run)} ({summary.setting(run)})")]
    columns, rows = summary.grid(run)
    if rows:
        table = [["backend", *(f"{m} {b}" for m, b in columns)], ["---", *["--:"] * len(columns)]]
        for backend, row in list(rows.items())[:_MOST_ROWS]:
            cells = [summary.cell_text(row[column]) for column in columns]
            table.append([_text(backend), *(f"**{c}**" if " " in c else c for c in cells)])
        blocks += ["\n".join(f"| {' | '.join(row)} |" for row in table), summary.LEGEND]
        blocks += [_LEFT_OUT] * (len(rows) > _MOST_ROWS)
    if backends := graph_support(run)[:_MOST_ROWS]:
        lines = [HEADINGS, ["---"] * len(HEADINGS), *(map(_text, b.cells) for b in backends)]
        blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        blocks += [f"**{_text(b.refutation)}**" for b in backends if b.refuted_by]
    return [*blocks, *map(_text, summary.notes(run))]


def _shortened(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} [cut short]"


def _text(text: str) -> str:
    """An underscore inside a word is no markup, and backends' names are full of them."""
    markup = r"[\\`*\[\]<>&|~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(markup, r"\\\g<0>", _shortened(printable(text)))


def _code(text: str) -> str:
    text = _shortened(printable(text))
    ticks = _backticks(text, 1)
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def _backticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
