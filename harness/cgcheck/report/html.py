"""The report as one page that needs no other file. Its script draws the list of cases."""

import operator
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from msgspec.structs import replace

from cgcheck.core.errors import Status
from cgcheck.core.text import command
from cgcheck.report import summary
from cgcheck.report.content import Report
from cgcheck.report.diff import Change
from cgcheck.results.run import VERDICTS, Run

_GROUPS_OPEN = 10
_SHOWN = ("id", "mode", "batch", "padded", "verdict", "reason", "findings", "error", "errors")
_COLUMNS = (*_SHOWN, "backend", "checks", "repeat", "change", "tolerance")
_LOADER = jinja2.FileSystemLoader(Path(__file__).parent / "page")
_PAGES = jinja2.Environment(
    loader=_LOADER, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
)


def render_html(report: Report) -> str:
    changed: dict[str, Change] = {}
    for group in (group for section in report.sections for group in section.groups):
        for change in group.changes:
            if change.case:
                changed.setdefault(change.case.key, change)
    cases = report.run.cases
    present = {case.key for case in cases} if changed else set()
    absent = [change.case for key, change in changed.items() if change.case and key not in present]
    listed = replace(report.run, cases=[*cases, *absent])
    data = msgspec.json.encode(_data(listed, changed, len(cases)))
    return _PAGES.get_template("page.html").render(
        report=report,
        passed=report.status == Status.PASSED,
        summary=summary,
        tables=report.tables,
        values={
            "backend": sorted({name.strip().upper() for name in listed.tally("backend")}),
            **{name: sorted(listed.tally(name)) for name in ("mode", "batch")},
        },
        verdicts=[*VERDICTS, *(["missing"] if absent else [])],
        groups_open=_GROUPS_OPEN,
        # Without a `<`, no text can end the script element that holds this.
        data=data.decode().replace("<", "\\u003c"),
    )


def _data(run: Run, changed: dict[str, Change], present: int) -> dict[str, Any]:
    """The cases after the first `present` are missing. A row names its checks by their number."""
    tolerances = {engine.id: engine.tolerance for engine in run.engines}
    texts = {key: f"{change.topic}: {change.text}" for key, change in changed.items()}
    checks = {each: number for number, each in enumerate(run.tally("checks"))}
    shown = operator.attrgetter(*_SHOWN)
    rows = [
        (
            *shown(case),
            case.backend.strip().upper(),
            checks[case.checks],
            command(case.repeat) if case.repeat else "",
            texts.get(case.key, ""),
            case.tolerance or tolerances.get(case.engine),
        )
        for case in run.cases
    ]
    return {"columns": _COLUMNS, "checks": list(checks), "rows": rows, "present": present}
