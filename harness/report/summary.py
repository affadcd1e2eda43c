"""A run by itself: its counts, the backend x mode x batch grid, and what it leaves open."""

from collections import Counter, defaultdict
from typing import get_args

from harness.report.text import counted
from harness.results.run import VERDICTS, Run, Verdict
from harness.scenario import BatchKind
from harness.spec import MODES

EMULATION_PAGE = "docs/emulation.md"
Column = tuple[str, str]
Grid = dict[str, dict[Column, Counter[Verdict]]]
_WORST_FIRST: tuple[Verdict, ...] = ("fail", "error", "known", "pass", "unsupported")


def headline(run: Run) -> str:
    counts = run.count()
    verdicts = ", ".join(f"{counts[v]:,} {v}" for v in VERDICTS if counts[v]) or "none has run"
    return f"{counted(len(run.cases), 'case')}: {verdicts}"


def setting(run: Run) -> str:
    environment = run.environment
    versions = {"vLLM": environment.vllm, "PyTorch": environment.torch}
    return ", ".join([environment.device, *(f"{k} {v}" for k, v in versions.items() if v)])


def grid(run: Run) -> tuple[list[Column], Grid]:
    cells: Grid = defaultdict(lambda: defaultdict(Counter))
    for case in run.cases:
        cells[case.backend.strip().upper()][case.mode, case.batch][case.verdict] += 1
    used = {column for row in cells.values() for column in row}
    every = [(mode, batch) for mode in MODES for batch in get_args(BatchKind)]
    return [column for column in every if column in used], dict(sorted(cells.items()))


def worst(counts: Counter[Verdict]) -> Verdict | None:
    return next((verdict for verdict in _WORST_FIRST if counts[verdict]), None)


def cell_text(counts: Counter[Verdict]) -> str:
    match verdict := worst(counts):
        case None:
            return ""
        case "unsupported":
            return "-"
        case "pass":
            return str(counts[verdict])
        case _:
            return f"{counts[verdict]} {verdict}"


LEGEND = "A number counts passing cases, and - is a batch kind that the backend does not claim."


def notes(run: Run) -> list[str]:
    lines = []
    if run.environment.emulated:
        lines.append(
            f"This run is emulated on the CPU. {EMULATION_PAGE} says what that cannot see."
        )
    if part := run.selection.describe():
        lines.append(f"Selection: {part}.")
    if run.selection.model:
        lines.append(f"The model has random weights. Shrunk: {'; '.join(run.shrunk) or 'nothing'}.")
    hazards = sum(any(finding.hazard for finding in case.findings) for case in run.cases)
    if hazards:
        effect = "" if run.strict else "; --strict fails them"
        lines.append(f"Hazards in {counted(hazards, 'case')}{effect}.")
    lines += [f"Unused known failure: {flag}." for flag in run.unused_known_failures]
    if run.backends_not_run and run.environment.emulated:
        lines.append(f"Backends not run: {', '.join(run.backends_not_run)}.")
    elif run.backends_not_run:
        others = counted(len(run.backends_not_run), "other registered backend")
        lines.append(f"Not run: {others}; results.json says why.")
    if run.not_checked:
        lines.append(f"Not checked: {'; '.join(run.not_checked)}.")
    return lines
