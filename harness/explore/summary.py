"""What an exploration prints at its end."""

from harness.explore.coverage import EDGES, Coverage
from harness.explore.lab import ERROR
from harness.explore.search import Search
from harness.report.summary import EMULATION_PAGE, setting
from harness.report.text import counted, printable
from harness.results.run import Run
from harness.spec import MODES


def tally(search: Search) -> str:
    errors = sum(dossier.symptom.kind == ERROR for dossier in search.dossiers)
    parts = [
        counted(search.finished_rounds, "round"),
        counted(search.coverage.scenarios.total(), "scenario"),
        counted(search.coverage.steps, "step"),
        counted(len(search.dossiers) - errors, "finding"),
    ]
    return ", ".join(parts + [counted(errors, "error")] * bool(errors))


def progress(search: Search) -> str:
    """Investigations add no steps, so the tally alone would seem to stand still."""
    waiting = search.unconcluded
    return tally(search) + (f"; {waiting} to confirm and shrink" if waiting else "")


def summary(search: Search, blank: Run, with_edges: bool) -> str:
    coverage = search.coverage
    dossiers = sorted(search.dossiers, key=lambda dossier: dossier.round)
    blocks = [_backends(coverage), _edges(coverage) if with_edges else ""] * bool(coverage.steps)
    blocks += [dossier.describe() for dossier in dossiers]
    notes = [f"{tally(search)} ({setting(blank)})"]
    if blank.environment.emulated:
        notes.append(
            f"This run is emulated on the CPU. {EMULATION_PAGE} says what that cannot see."
        )
    if coverage.known:
        notes.append(f"Known failures in {counted(coverage.known, 'scenario')}.")
    notes += [
        f"Hazard: {name}, in {counted(count, 'scenario')}."
        for name, count in sorted(coverage.hazards.items())
    ]
    notes += [f"Unsupported: {refusal}" for refusal in sorted(coverage.refusals)]
    text = "\n\n".join([*filter(None, blocks), "\n".join(map(printable, notes))])
    return "\n".join(map(printable, text.split("\n")))


def _backends(coverage: Coverage) -> str:
    rows = [["backend", "engines", "scenarios", *(f"{mode} steps" for mode in MODES)]]
    for backend, modes in sorted(coverage.modes.items()):
        numbers = len(coverage.engines[backend]), coverage.scenarios[backend]
        rows.append([backend, *(f"{n:,}" for n in (*numbers, *(modes[mode] for mode in MODES)))])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows
    )


def _edges(coverage: Coverage) -> str:
    return "\n".join(["Steps with:", *(f"{coverage.edges[edge]:9,}  {edge}" for edge in EDGES)])
