"""Runs in which nothing fails because nothing was checked."""

from collections import defaultdict

from cgcheck.core.finding import DEATHS
from cgcheck.results.grid import grids
from cgcheck.results.run import Case, Run


def why_unchecked(run: Run) -> str:
    """A shard is judged once it is merged."""
    if run.selection.is_part or not run.cases:
        return ""
    ran: defaultdict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        if case.verdict != "unsupported":
            ran[case.backend].append(case)
    if not ran:
        return f"no case could run: {run.cases[0].id}: {run.cases[0].reason}"
    part = run.selection
    for backend, cause in refusing_backends(run).items():
        # A user's model is tried on all backends, and it is no fault to turn one model down.
        if backend in part.backends or not part.changes_engines:
            return f"{backend} was not checked: it refused every setup: {cause}"
    for backend, cases in ran.items():
        if any(case.verdict != "known" for case in cases):
            continue
        # Repeating one known failure is no broken run, as long as its engine computes something.
        if all(map(_died_unchecked, cases)):
            return f"{backend} was not checked: it never ran a step, and known failures excuse that"
        if backend in run.declared and not part.narrows_backends:
            return f"{backend} has no passing case: known failures excuse all of them"
    for backend, grid in grids(run).items() if run.whole_grid and not part.picked else ():
        if empty := ", ".join(place.text for place in grid.empty):
            return f"the grid of {backend} has empty cells: {empty}"
    return ""


def refusing_backends(run: Run) -> dict[str, str]:
    """Those that vLLM accepts and that never computed a row, with what they raised."""
    ran = {case.backend for case in run.cases if case.verdict != "unsupported"}
    return {c.backend: c.refusal for c in run.cases if c.refusal and c.backend not in ran}


def _died_unchecked(case: Case) -> bool:
    return case.error is None and any(finding.kind in DEATHS for finding in case.findings)
