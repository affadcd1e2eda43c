"""Starts vLLM on this machine, and asks it what can run here."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun, choose
from cgcheck.core.spec import Setup
from cgcheck.core.survey import Survey, SurveyTask
from cgcheck.core.user_model import Models
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.costs import peaks_key, read_costs
from cgcheck.planning.coverage import new_code
from cgcheck.planning.gpus import Gpu, visible_gpus
from cgcheck.planning.grid import likely_home
from cgcheck.planning.inventory import installed_vllm, read_inventory
from cgcheck.planning.machine import first_gpu
from cgcheck.planning.matrix import Matrix, MatrixEntry, read_matrix
from cgcheck.planning.options import RunOptions
from cgcheck.planning.selection import names_engine
from cgcheck.planning.shrinking import shrunk_models
from cgcheck.planning.user_matrix import fitted_matrix
from cgcheck.process.group import ask
from cgcheck.process.launcher import launch

_NO_SHARING = "ranks cannot share a GPU in EXCLUSIVE_PROCESS mode"


class Host(Struct, frozen=True):
    """One machine, as all of its workers share it."""

    launcher: str
    gpus: tuple[Gpu, ...]
    survey: Survey
    models: Models = Models()
    peaks: dict[str, float] = {}
    """By engine, the GPU memory that a rank took in an earlier run of this kind."""
    new_in_vllm: tuple[str, ...] = ()

    @property
    def exclusive(self) -> bool:
        return any(gpu.exclusive for gpu in self.gpus)


def launch_vllm(
    emulated: bool, notices: int | None = None, keyboard: int | None = None
) -> AbstractContextManager[Path]:
    if notices is not None:
        os.write(notices, b"[cgcheck] importing vLLM\n")
    return launch("cgcheck.engine.entry", emulated, notices, keyboard)


@contextlib.contextmanager
def open_host(
    options: RunOptions, notices: int | None, keyboard: int | None = None, narrow: bool = False
) -> Iterator[Host]:
    """Refuses what it can before the slow import of vLLM. The survey may be `narrow`."""
    gpus = usable_gpus(options.emulate, options.require_gpu)
    if not options.selection.has_own_models:
        assigned_entries(options, host_matrix(options, gpus, Models()))
    with launch_vllm(not gpus, notices, keyboard) as launcher:
        inventory = read_inventory(package := installed_vllm().resolve())  # Beside the import.
        models = shrunk_models(options, launcher, gpus)
        entries = assigned_entries(options, host_matrix(options, gpus, models))
        setups = tuple(entry.setup for entry in entries)
        survey = narrow and _narrow_survey(options, launcher, gpus, entries)
        survey = survey or surveyed(options, launcher, gpus, setups)
        key = peaks_key(survey.environment.device, options.selection)
        # The launcher does not import from the working folder, as `python -m` does.
        same = Path(survey.package) == package
        new = new_code(inventory if same else read_inventory(Path(survey.package)))
        yield Host(str(launcher), gpus, survey, models, read_costs("gpu-bytes").get(key, {}), new)


def usable_gpus(emulate: bool, require_gpu: bool) -> tuple[Gpu, ...]:
    gpus = () if emulate else visible_gpus()
    if require_gpu and not gpus:
        raise BrokenRun("--require-gpu was given, and no NVIDIA GPU is visible")
    return gpus


def surveyed(
    options: RunOptions, launcher: Path, gpus: tuple[Gpu, ...], setups: tuple[Setup, ...]
) -> Survey:
    selection = options.selection
    task = SurveyTask(setups, selection.backends, False, not selection.changes_engines)
    survey: Survey = ask(launcher, task, first_gpu(gpus))
    if selection.profile != "architectures" or options.model:
        _check_configured(options, survey, setups[0])
    return on_these_gpus(survey, gpus, setups)


def _narrow_survey(
    options: RunOptions, launcher: Path, gpus: tuple[Gpu, ...], entries: list[MatrixEntry]
) -> Survey | None:
    """Of one backend on one setup, as in a failure's command. Only a whole one can say why not."""
    selection = options.selection
    if selection.changes_engines or (len(selection.backends), len(selection.engines)) != (1, 1):
        return None
    if options.known_files:  # Whether an entry is stale depends on the whole matrix.
        return None
    name = selection.engines[0].partition("/")[0]
    setups = [entry.setup for entry in entries]
    if not (named := [setup for setup in setups if names_engine(name, setup.name)]):
        return None
    # Which cases a setup has depends on whether it is the one that fills the backend's grid.
    homes = (likely_home(entries, selection.backends[0].strip().upper(), each) for each in named)
    wanted = {each.name for each in (*named, *homes)}
    named = [setup for setup in setups if setup.name in wanted]
    # Recurrent backends are asked about the first setup's config.
    asked = tuple(named) if not any(s.recurrent for s in named) else (setups[0], *named)
    task = SurveyTask(asked, selection.backends, ask_all=False, narrow=True)
    survey = on_these_gpus(ask(launcher, task, first_gpu(gpus)), gpus, asked)
    offered = {o.setup for backend in survey.backends for o in backend.accepted if o.by_default}
    all_run = all(setup.name in offered for setup in named)
    all_run = all_run and not (survey.refusals or survey.absent)
    return survey if all_run else None


def on_these_gpus(survey: Survey, gpus: tuple[Gpu, ...], setups: tuple[Setup, ...]) -> Survey:
    """Adds the driver, and leaves out the setups whose ranks would share an exclusive GPU."""
    exclusive = any(gpu.exclusive for gpu in gpus)
    absent = {s.name: _NO_SHARING for s in setups if exclusive and s.ranks.count > len(gpus)}
    backends = tuple(
        replace(backend, accepted=tuple(a for a in backend.accepted if a.setup not in absent))
        for backend in survey.backends
    )
    environment = replace(survey.environment, driver=gpus[0].driver if gpus else "")
    return replace(
        survey, environment=environment, backends=backends, absent=survey.absent | absent
    )


def host_matrix(options: RunOptions, gpus: tuple[Gpu, ...], models: Models) -> Matrix:
    matrix = read_matrix(not gpus, options.selection.profile)
    return fitted_matrix(matrix, options.selection, models.shrunk, options.engine)


def assigned_entries(options: RunOptions, matrix: Matrix) -> list[MatrixEntry]:
    scenarios, selection = options.scenarios or matrix.scenarios, options.selection
    entries = assign_scenarios(matrix.entries, scenarios, {*selection.only, *selection.scenarios})
    for name in selection.only:
        choose("scenario", name, (scenario.slug for scenario in scenarios))
    return entries


def _check_configured(options: RunOptions, survey: Survey, first: Setup) -> None:
    """The first setup is the plainest, so its failure is not about one model or option."""
    if cause := survey.refusals.get(first.name):
        error = BadInput if options.selection.changes_engines else BrokenRun
        raise error(f"vLLM cannot configure the setup {first.name}: {cause}")
    if options.selection.changes_engines and not any(
        backend.accepted for backend in survey.backends
    ):
        asked = (b for b in survey.backends if b.declared or b.name in first.fixed_backends)
        reasons = (f"{b.name}: {b.reason}" for b in asked)
        raise BadInput(f"no backend takes the setup {first.name} here. {'. '.join(reasons)}")
