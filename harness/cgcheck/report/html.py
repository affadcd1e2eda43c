"""The report as one page that needs no other file. Its script draws the list of cases."""

from pathlib import Path
from typing import Any

import jinja2
import msgspec

from cgcheck.core.errors import Status
from cgcheck.core.text import command
from cgcheck.report import summary
from cgcheck.report.content import Report
from cgcheck.results.run import VERDICTS, Case

_GROUPS_OPEN = 10
_SHOWN = (
    *("id", "mode", "batch", "padded", "verdict"),
    *("reason", "findings", "error", "errors", "checks"),
)
_LOADER = jinja2.FileSystemLoader(Path(__file__).parent / "page")
_PAGES = jinja2.Environment(
    loader=_LOADER, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
)


def render_html(report: Report) -> str:
    run = report.run
    tolerances = {engine.id: engine.tolerance for engine in run.engines}
    changes: dict[str, str] = {}
    cases = {case.key: case for case in run.cases}
    absent = []
    for section in report.sections:
        for change in (change for group in section.groups for change in group.changes):
            if change.case:
                changes.setdefault(change.case.key, f"{section.topic}: {change.text}")
                if change.case.key not in cases:
                    absent.append(change.case)
    rows = [_row(case, changes, tolerances) for case in run.cases]
    rows += [_row(case, changes, tolerances) | {"verdict": "missing"} for case in absent]
    return _PAGES.get_template("page.html").render(
        report=report,
        passed=report.status == Status.PASSED,
        summary=summary,
        tables=report.tables,
        values={key: sorted({row[key] for row in rows}) for key in ("backend", "mode", "batch")},
        verdicts=[*VERDICTS, *(["missing"] if absent else [])],
        groups_open=_GROUPS_OPEN,
        # Without a `<`, no text can end the script element that holds this.
        data=msgspec.json.encode(rows).decode().replace("<", "\\u003c"),
    )


def _row(case: Case, changes: dict[str, str], tolerances: dict[str, float]) -> dict[str, Any]:
    return {key: getattr(case, key) for key in _SHOWN} | {
        "backend": case.backend.strip().upper(),
        "repeat": command(case.repeat) if case.repeat else "",
        "change": changes.get(case.key, ""),
        "tolerance": case.tolerance or tolerances.get(case.engine),
    }
