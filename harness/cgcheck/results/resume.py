"""`--resume`: the verdicts of earlier runs that a new one need not get again."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.planning.plan import Plan
from cgcheck.results.folder import ResultsFolder
from cgcheck.results.run import Case, Run, read_run


class Resumed(NamedTuple):
    parts: dict[Path, Run]
    """By result file, with only the engines that are kept from it."""

    @property
    def engines(self) -> tuple[str, ...]:
        return tuple(sorted({case.engine for run in self.parts.values() for case in run.cases}))

    def added_to(self, blank: Run) -> Run:
        engines = [engine for run in self.parts.values() for engine in run.engines]
        cases = [case for run in self.parts.values() for case in run.cases]
        return replace(blank, resumed=self.engines, engines=engines, cases=cases)

    def copy_files_to(self, folder: ResultsFolder) -> None:
        for file, run in self.parts.items():
            folder.add_files_of(file, run)


def resumed_from(files: Sequence[Path], plan: Plan) -> Resumed:
    """The last run that has an engine decides about it.

    An engine is kept whole or not at all, since a case can depend on those before it.
    """
    # A user's entry is named by its place in a file, which may hold another one by now.
    known = {bug.name for bug in plan.options.known if bug.built_in}
    left, parts = plan.cases, {}
    for file in dict.fromkeys(reversed(files)):
        earlier = read_run(file)
        if cause := _why_not(earlier, plan):
            raise BadInput(f"--resume cannot use {file}: {cause}")
        settled = {case.id: case for case in earlier.cases if _is_settled(case, known)}
        unfinished = {case.engine.id for case in left if case.id not in settled}
        cases = [settled[case.id] for case in left if case.engine.id not in unfinished]
        kept, tried = ({case.engine for case in each} for each in (cases, earlier.cases))
        engines = [engine for engine in earlier.engines if engine.id in kept]
        parts[file] = replace(earlier, engines=engines, cases=cases)
        left = [case for case in left if case.engine.id not in tried]
    return Resumed(parts)


def _is_settled(case: Case, known: set[str]) -> bool:
    return case.verdict not in ("fail", "error") and all(met.name in known for met in case.bugs)


def _why_not(earlier: Run, plan: Plan) -> str:
    here, asked = plan.host.survey.environment, plan.selection
    if "-dirty" in here.vllm_commit + here.plugins:
        return "a checkout has edits that are not committed, so it may have checked other code"
    if changes := earlier.environment.changes_to(here):
        return f"its environment differs: {'; '.join(changes)}"
    if asked.scenarios or earlier.selection.scenarios:
        return "a result file does not hold the steps of --batch and --scenarios"
    options = {
        "the command": (earlier.selection.command, asked.command),
        "--profile": (earlier.selection.profile, asked.profile),
        "--model": (earlier.selection.model, asked.model),
        "--engine-arg": (earlier.selection.engine_args, asked.engine_args),
        "--strict": (earlier.strict, plan.options.strict),
    }
    differing = ", ".join(name for name, (then, now) in options.items() if then != now)
    return differing and f"it differs in {differing}"
