"""The folder of accepted runs, one for each device, model and profile."""

import re
from pathlib import Path

from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.core.survey import EMULATED
from cgcheck.core.text import counted
from cgcheck.results.folder import OF_A_BASELINE, check_nothing_is_lost
from cgcheck.results.run import Case, Run, read_run, write_run
from cgcheck.results.stale import FILE_NAME
from cgcheck.results.unchecked import why_unchecked


def find_baseline(run: Run, baselines: Path) -> Path | None:
    """The baseline of the run's device, or else that of another GPU."""
    if (own := _folder(run, baselines) / FILE_NAME).is_file():
        return own
    others = sorted(baselines.glob(f"*/{_within_device(run) / FILE_NAME}"))
    on_gpus = (file for file in others if file.relative_to(baselines).parts[0] != EMULATED)
    return None if run.environment.emulated else next(on_gpus, None)


def check_baselines(baselines: Path) -> None:
    """Of a folder that the user has named."""
    patterns = ("*/" * depth + FILE_NAME for depth in (1, 2, 3))
    if not any(any(baselines.glob(pattern)) for pattern in patterns):
        cause = "holds no baseline" if baselines.is_dir() else "is not a folder"
        raise BadInput(f"--baselines {baselines} {cause}")


def accept(run: Run, baselines: Path) -> Path:
    if run.incomplete:
        raise BadInput(f"an incomplete run cannot be a baseline: {run.incomplete}")
    if errors := run.count()["error"]:
        raise BadInput(f"a run with errors cannot be a baseline: {errors} cases could not run")
    if not run.count()["pass"]:
        cause = why_unchecked(run) or f"it has {counted(len(run.cases), 'case')}, and none passes"
        raise BadInput(f"a run without a passing case cannot be a baseline: {cause}")
    if run.selection.changed and run.selection.changed.skipped:
        raise BadInput("a run that --changed has narrowed cannot be a baseline; run all engines")
    if run.selection.shard:
        raise BadInput("one shard cannot be a baseline; join them with `cgcheck merge` first")
    folder = _folder(run, baselines)
    check_nothing_is_lost(folder, OF_A_BASELINE)
    file = folder / FILE_NAME
    part = run.selection.describe()
    if part and file.exists() and read_run(file).selection.describe() != part:
        raise BadInput(
            f"the run is a selection ({part}), and would replace {file}, which covers other "
            "cases; delete that first if this is meant"
        )
    write_run(folder, replace(run, cases=list(map(_without_logs, run.cases))))
    return file


def _without_logs(case: Case) -> Case:
    """A baseline gets committed, and logs name the folders of the machine that wrote them."""
    findings = tuple(replace(finding, log="") for finding in case.findings)
    return replace(case, findings=findings, log="", dump="")


def _folder(run: Run, baselines: Path) -> Path:
    return baselines / _plain(run.environment.device) / _within_device(run)


def _within_device(run: Run) -> Path:
    selection = run.selection
    model = f"model-{_plain(selection.model)}" if selection.model else ""
    command = "" if selection.command == "run" else selection.command
    return Path(command, model, "" if selection.profile == "gate" else selection.profile)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "unknown"
