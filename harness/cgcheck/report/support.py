"""Sets the graph support that each backend declares beside what its cases have shown."""

from collections import defaultdict
from typing import get_args

from cgcheck.core.spec import GraphSupport
from cgcheck.core.text import counted
from cgcheck.report.table import Cell, Column, Note, Table
from cgcheck.results.grid import grids
from cgcheck.results.run import Case, Run

_LEVELS: tuple[GraphSupport, ...] = get_args(GraphSupport)
_SINGLE_TOKEN, _UNIFORM, _ALWAYS = 1, 2, 3
_KINDS = {_SINGLE_TOKEN: "decodes", _UNIFORM: "draft tokens", _ALWAYS: "mixed batches"}
_NOT_THE_GRAPH = ("reference-mismatch", "wrong-mode", "wrong-backend")


def support_table(run: Run) -> Table:
    """Of the backends that have a case in `full` mode."""
    by_backend: defaultdict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        by_backend[case.backend.strip().upper()].append(case)
    levels = {name.strip().upper(): " or ".join(each) for name, each in run.declared.items()}
    supports = grids(run)
    drafted = {engine.backend for engine in run.engines if engine.drafter and not engine.patched}
    rows, notes = [], []
    for backend, cases in sorted(by_backend.items()):
        if not any(case.mode == "full" for case in cases):
            continue
        declared, (verified, refuting) = levels.get(backend) or "unknown", _verified(cases)
        outcome = Cell(f"{verified}, REFUTED", "fail") if refuting else Cell(verified)
        if (setups := _with_known_bugs(cases)) and not refuting:
            outcome = Cell(f"{verified}, but for known bugs in {', '.join(setups)}", "known")
        not_run = _not_run(supports[backend].support, cases)
        not_run += [] if backend in drafted else ["a drafter's passes"]
        rows.append([Cell(backend), Cell(declared), outcome, Cell(", ".join(not_run))])
        if refuting:
            text = (
                f"Refuted: {backend} declares {declared}, and FULL graphs go wrong in "
                f"{counted(len(refuting), 'case')}, such as {refuting[0].id}."
            )
            notes.append(Note(text, refuting[0].id))
    headings = "backend", "declared graph support", "verified", "not verified, as it did not run"
    return Table(list(map(Column, headings)), rows, notes, "Graph support")


def _not_run(support: GraphSupport, cases: list[Case]) -> list[str]:
    """The kinds of batch that the backend claims, and that no FULL graph has taken."""
    ran = {_shown(case) for case in cases if case.mode == "full" and case.verdict != "unsupported"}
    return [_KINDS[level] for level in range(1, _LEVELS.index(support) + 1) if level not in ran]


def _verified(cases: list[Case]) -> tuple[str, list[Case]]:
    """A fault that also shows without FULL graphs verifies nothing, and refutes nothing."""
    full = [case for case in cases if case.mode == "full" and case.verdict != "known"]
    full = [case for case in full if not _wrong_before_a_full_graph(case)]
    others = (finding for case in cases if not _has_full_graphs(case) for finding in case.findings)
    elsewhere = {finding.kind for finding in others if not finding.hazard}
    wrong = sorted(filter(_cause, full), key=lambda case: (_tested(case), len(case.id), case.id))
    ceiling = _tested(wrong[0]) if wrong else len(_LEVELS)
    shown = {_shown(case) for case in full if case.verdict == "pass"}
    # Each claim includes those below it.
    level = next(n for n in range(len(_LEVELS)) if n + 1 not in shown or n + 1 >= ceiling)
    refuting = (case for case in wrong if _cause(case) not in (*elsewhere, *_NOT_THE_GRAPH))
    return _LEVELS[level] if level else "nothing", list(refuting)


def _cause(case: Case) -> str:
    return next((finding.kind for finding in case.findings if not finding.hazard), "")


def _with_known_bugs(cases: list[Case]) -> list[str]:
    """The setups whose FULL graphs have any. They need no action, and say nothing of the others."""
    known = (case for case in cases if case.mode == "full" and case.verdict == "known")
    of_graphs = (case for case in known if _cause(case) not in _NOT_THE_GRAPH)
    return sorted({case.engine.partition("/")[2].partition("/")[0] for case in of_graphs})


def _wrong_before_a_full_graph(case: Case) -> bool:
    """Such as in the piecewise prefill of a context, which the later steps read."""
    faults = [
        (not f.at.context, f.at.number, f.mode != "full")
        for f in case.findings
        if f.at and f.mode and not f.hazard
    ]
    return bool(faults) and min(faults)[-1]


def _shown(case: Case) -> int:
    """The claim that a pass speaks for. Decode graphs also take one-token prompt chunks."""
    if case.batch == "speculative":
        return _UNIFORM
    return _ALWAYS if case.batch != "decode" and _takes_any_batch(case) else _SINGLE_TOKEN


def _tested(case: Case) -> int:
    """The claim that a failure speaks against."""
    return _ALWAYS if _takes_any_batch(case) else _shown(case)


def _has_full_graphs(case: Case) -> bool:
    """A case of another mode may replay them too, before its last step."""
    return case.mode == "full" or case.engine.upper().rpartition("/")[2].startswith("FULL")


def _takes_any_batch(case: Case) -> bool:
    return case.engine.upper().endswith("/FULL")
