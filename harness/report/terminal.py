"""The report for a terminal."""

import textwrap

from harness.report import summary
from harness.report.content import PASSED, Report
from harness.report.support import HEADINGS, graph_support
from harness.report.text import printable
from harness.results.run import Run
from harness.survey import Survey

_GROUPS_A_SECTION = 10
_WIDTH = 100
_STYLES = {"fail": "1;31", "error": "1;31", "known": "33", "pass": "32", "bold": "1"}


def render_terminal(report: Report, colour: bool) -> str:
    style = "pass" if report.status == PASSED else "fail"
    lines = [_styled(printable(f"cgcheck: {report.outcome}"), style, colour)]
    lines += [f"Warning: {printable(warning)}" for warning in report.warnings]
    for section in report.sections:
        lines += ["", _styled(f"{section.topic} ({section.size:,})", "bold", colour)]
        for group in section.groups[:_GROUPS_A_SECTION]:
            lines.append(f"  {printable(group.title)}")
            lines += [f"    {line}" for line in group.details.splitlines()]
        if rest := sum(len(group.changes) for group in section.groups[_GROUPS_A_SECTION:]):
            lines.append(f"  and {rest:,} more, which the HTML report lists")
    return "\n".join([*lines, "", render_summary(report.run, colour)])


def render_summary(run: Run, colour: bool) -> str:
    lines = [*_grid(run, colour), *_support(run, colour)]
    lines += [printable(f"{summary.headline(run)} ({summary.setting(run)})")]
    if run.incomplete:
        lines.append(_styled(printable(f"INCOMPLETE: {run.incomplete}"), "fail", colour))
    for note in summary.notes(run):
        lines += _wrapped(note)
    return "\n".join(lines) + "\n"


def render_backends(survey: Survey) -> str:
    rows = [("BACKEND", "DECLARED GRAPH SUPPORT", "RUNS HERE")]
    for backend in survey.backends:
        claims = dict.fromkeys(offer.claim for offer in backend.offers)
        runs = f"no: {backend.reason}" if backend.reason else "yes"
        rows.append((backend.name, " or ".join(claims) or backend.declared or "unknown", runs))
    lines = _columns(rows)
    lines.append(f"Device: {survey.device}; vLLM {survey.versions['vllm']}")
    return "".join(f"{printable(line)}\n" for line in lines)


def _grid(run: Run, colour: bool) -> list[str]:
    columns, rows = summary.grid(run)
    if not rows:
        return []
    margin = max(len(printable(backend)) for backend in rows)
    modes = batches = " " * margin
    lines = [printable(backend).ljust(margin) for backend in rows]
    for index, (mode, batch) in enumerate(columns):
        first = index == 0 or columns[index - 1][0] != mode
        cells = [row[mode, batch] for row in rows.values()]
        gap = " | " if first else " "
        alone = sum(other == mode for other, _ in columns) == 1
        width = max(len(batch), len(mode) * alone, *(len(summary.cell_text(c)) for c in cells))
        modes = modes.ljust(len(batches)) + gap + mode if first else modes
        batches += gap + batch.rjust(width)
        for number, cell in enumerate(cells):
            text = summary.cell_text(cell).rjust(width)
            lines[number] += gap + _styled(text, summary.worst(cell), colour)
    return [modes, batches, *lines, summary.LEGEND, ""]


def _support(run: Run, colour: bool) -> list[str]:
    if not (backends := graph_support(run)):
        return []
    lines = _columns([HEADINGS, *(backend.cells for backend in backends)])
    for refuted in (backend for backend in backends if backend.refuted_by):
        lines += (_styled(line, "fail", colour) for line in _wrapped(refuted.refutation))
    return [*lines, ""]


def _columns(rows: list[tuple[str, str, str]]) -> list[str]:
    first, second = (max(len(printable(row[column])) for row in rows) for column in (0, 1))
    cells = (map(printable, row) for row in rows)
    return [f"{name:{first}}  {claim:{second}}  {rest}" for name, claim, rest in cells]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _styled(text: str, style: str | None, colour: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and style in _STYLES else text
