"""Starts vLLM on this machine, and asks it what a request can run here."""

from msgspec import Struct

from harness.engine.client import shrink_model, take_survey
from harness.engine.launcher import Launcher
from harness.engine.messages import SurveyTask
from harness.errors import BadInput, BrokenRun, choose
from harness.machine import Gpu, places, visible_gpus
from harness.matrix_file import Matrix, Row, read_matrix
from harness.own_model import Shrunk
from harness.placement import place
from harness.plugin.options import Request
from harness.survey import Survey
from harness.tailor import tailored


class Site(Struct, frozen=True):
    """One machine, as all of its workers share it."""

    launcher: str
    gpus: tuple[Gpu, ...]
    survey: Survey
    model: Shrunk | None = None


def open_site(request: Request, notices: int | None) -> tuple[Site, Launcher]:
    """Refuses what it can before the slow import of vLLM."""
    gpus = () if request.emulate else visible_gpus()
    if request.require_gpu and not gpus:
        raise BrokenRun("--require-gpu was given, and no NVIDIA GPU is visible")
    if not request.model:
        placed_rows(request, site_matrix(request, gpus, None))
    launcher = Launcher(emulated=not gpus, notices=notices)
    try:
        gpu = next(iter(places(gpus)), None)
        model = shrink_model(launcher.folder, request.model, gpu) if request.model else None
        setups = tuple(row.setup for row in placed_rows(request, site_matrix(request, gpus, model)))
        task = SurveyTask(setups, request.selection.backends, ask_all=False)
        survey = take_survey(launcher.folder, task, gpu)
        _check_configured(request, survey, setups[0].name)
    except BaseException:
        launcher.close()
        raise
    return Site(str(launcher.folder), gpus, survey, model), launcher


def site_matrix(request: Request, gpus: tuple[Gpu, ...], model: Shrunk | None) -> Matrix:
    matrix = read_matrix(not gpus, request.selection.profile)
    return tailored(matrix, request.selection, model, request.engine)


def placed_rows(request: Request, matrix: Matrix) -> list[Row]:
    scenarios = request.scenarios or matrix.scenarios
    rows = place(matrix.rows, scenarios)
    for name in request.selection.only:
        choose("scenario", name, (scenario.slug for scenario in scenarios))
    return rows


def _check_configured(request: Request, survey: Survey, first_setup: str) -> None:
    """The first setup is the plainest, so its failure is not about one model or option."""
    if cause := survey.refusals.get(first_setup):
        error = BadInput if request.selection.tailored else BrokenRun
        raise error(f"vLLM cannot configure the setup {first_setup}: {cause}")
    if request.selection.tailored and not any(backend.offers for backend in survey.backends):
        reasons = (f"{b.name}: {b.reason}" for b in survey.backends if b.declared)
        raise BadInput(f"no backend takes the setup {first_setup} here. {'. '.join(reasons)}")
