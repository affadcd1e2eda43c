"""Each builder and capture of vLLM, with the engines that have checked it, or why none has."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cgcheck.core.spec import MODES, Mode
from cgcheck.core.text import counted
from cgcheck.planning.coverage import gap_of
from cgcheck.planning.inventory import Inventory
from cgcheck.report.table import Cell, Column, Note, Table
from cgcheck.results.run import Run

Checked = dict[str, dict[str, set[Mode]]]
"""By qualified name and engine, the modes of the cases that got a verdict."""


def checked_code(runs: Iterable[Run]) -> Checked:
    found: defaultdict[str, dict[str, set[Mode]]] = defaultdict(dict)
    for run in runs:
        modes: defaultdict[str, set[Mode]] = defaultdict(set)
        for case in run.cases:
            if case.verdict in ("pass", "known", "fail"):
                modes[case.engine].add(case.mode)
        for engine in (each for each in run.engines if each.id in modes):
            shown = f"{engine.id} with a patch" if engine.patched else engine.id
            for name in (*engine.builders, *engine.captures):
                found[name].setdefault(shown, set()).update(modes[engine.id])
    return dict(found)


def unchecked_new_code(run: Run) -> list[str]:
    checked = checked_code([run]) if run.new_in_vllm else {}
    return [name for name in run.new_in_vllm if name not in checked]


def short_name(name: str) -> str:
    """A class that is defined inside a function goes by its module too."""
    outer, local, inner = name.removeprefix("vllm.").partition(".<locals>")
    return outer.rpartition(".")[0] + inner if local else outer


def coverage_tables(inventory: Inventory, runs: Sequence[Run], capability: str) -> list[Table]:
    """A plugin's builders and captures are listed too, if an engine has had them."""
    checked = checked_code(runs)
    engines = [engine for run in runs for engine in run.engines]
    builders = {*inventory.builders, *(name for each in engines for name in each.builders)}
    captures = {*inventory.captures, *(name for each in engines for name in each.captures)}
    return [
        _table("metadata builder", builders, checked, capability, with_modes=True),
        _table("graph capture", captures, checked, capability, with_modes=False),
    ]


def _table(
    noun: str, names: set[str], checked: Checked, capability: str, with_modes: bool
) -> Table:
    """Those that are checked come first, and those that this GPU cannot run last."""
    gaps = {name: gap_of(name, capability) for name in names - checked.keys()}
    rows = []
    for name in sorted(names & checked.keys()):
        first, *others = engines = checked[name]
        modes = set().union(*engines.values())
        text = first + (f" and {len(others):,} more" if others else "")
        text += f" ({', '.join(mode for mode in MODES if mode in modes)})" if with_modes else ""
        rows.append([Cell(f"yes: {text}", "pass"), Cell(short_name(name))])
    for name, gap in sorted(gaps.items(), key=lambda each: (not each[1].due, each[1].why, each[0])):
        rows.append([Cell(f"no: {gap.why}", "known" if gap.due else None), Cell(short_name(name))])
    undue = sum(not gap.due for gap in gaps.values())
    total = f"Checked: {len(names) - len(gaps)} of {counted(len(names) - undue, noun)}."
    total += f" {undue} more are not for engines on this device." if undue else ""
    return Table([Column("CHECKED"), Column(noun.upper())], rows, [Note(total)])
