"""The report for a GitHub step summary, a pull-request comment or a Buildkite annotation."""

from harness.report import summary
from harness.report.content import Group, Report
from harness.report.markup import code, fenced, plain, shortened, table
from harness.report.support import HEADINGS, graph_support
from harness.results.run import Run

MAX_BYTES = 60_000
"""GitHub's comments take 65,536 characters, and summaries and annotations 1 MiB."""
_GROUPS_A_SECTION = 20
_MOST_ROWS = 60
_LEFT_OUT = "_The rest did not fit. The HTML report has everything._"


def render_markdown(report: Report) -> str:
    blocks = [f"## cgcheck: {plain(report.outcome)}"]
    blocks += [f"> **Warning:** {plain(warning)}" for warning in report.warnings]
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
        return f"- {code(group.title)}"
    details = "\n".join(map(shortened, group.details.splitlines()))
    return f"{code(group.title)}\n\n{fenced(details, 'text')}"


def _summary(run: Run) -> list[str]:
    blocks = ["### This run", plain(f"{summary.headline(run)} ({summary.setting(run)})")]
    columns, rows = summary.grid(run)
    if rows:
        grid = [["backend", *(f"{m} {b}" for m, b in columns)], ["---", *["--:"] * len(columns)]]
        for backend, row in list(rows.items())[:_MOST_ROWS]:
            cells = [summary.cell_text(row[column]) for column in columns]
            grid.append([plain(backend), *(f"**{c}**" if " " in c else c for c in cells)])
        blocks += ["\n".join(f"| {' | '.join(row)} |" for row in grid), summary.LEGEND]
        blocks += [_LEFT_OUT] * (len(rows) > _MOST_ROWS)
    if backends := graph_support(run)[:_MOST_ROWS]:
        blocks.append(table(HEADINGS, (backend.cells for backend in backends)))
        blocks += [f"**{plain(b.refutation)}**" for b in backends if b.refuted_by]
    return [*blocks, *map(plain, summary.notes(run))]
