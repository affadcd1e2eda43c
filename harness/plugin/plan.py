"""Turns a request into the cases that this machine will run."""

from msgspec import Struct
from msgspec.structs import replace

import harness
from harness.engine.client import take_survey
from harness.engine.launcher import Launcher
from harness.engine.messages import SurveyTask
from harness.errors import BadInput, BrokenRun, choose
from harness.machine import Gpu, places, visible_gpus
from harness.matrix import PlannedCase, backend_names, cross, select
from harness.matrix_file import Matrix, Row, read_matrix
from harness.placement import place
from harness.plugin.options import Request
from harness.results.known import unused
from harness.results.run import FORMAT, Environment, Run
from harness.selection import Selection
from harness.survey import Survey

_NOT_CHECKED = (
    "tensor, pipeline, data and context parallelism",
    "LoRA, multimodal and encoder models",
    "sampling",
)
_NOT_EMULATED = "compiled kernels, streams and GPU memory (see docs/emulation.md)"


class Site(Struct, frozen=True):
    """One machine, as all of its workers share it."""

    launcher: str
    gpus: tuple[Gpu, ...]
    survey: Survey


class Plan(Struct, frozen=True):
    request: Request
    site: Site
    cases: list[PlannedCase]
    blank: Run
    """The result file, before any case has run."""


def open_site(request: Request, notices: int | None) -> tuple[Site, Launcher]:
    """Refuses what it can before the slow import of vLLM."""
    gpus = () if request.emulate else visible_gpus()
    if request.require_gpu and not gpus:
        raise BrokenRun("--require-gpu was given, and no NVIDIA GPU is visible")
    matrix = read_matrix(not gpus, request.selection.profile)
    rows = place(matrix.rows, request.scenarios or matrix.scenarios)
    for name in request.selection.only:
        choose("scenario", name, (s.slug for s in request.scenarios or matrix.scenarios))
    launcher = Launcher(emulated=not gpus, notices=notices)
    try:
        setups = tuple(row.setup for row in rows)
        task = SurveyTask(setups, request.selection.backends, ask_all=False)
        survey = take_survey(launcher.folder, task, next(iter(places(gpus)), None))
    except BaseException:
        launcher.close()
        raise
    return Site(str(launcher.folder), gpus, survey), launcher


def make_plan(request: Request, site: Site) -> Plan:
    matrix = read_matrix(not site.gpus, request.selection.profile)
    rows = place(matrix.rows, request.scenarios or matrix.scenarios)
    lost = _lost_setups(rows, request.selection, site.survey)
    named = backend_names(request.selection.backends, site.survey)
    whole = cross(rows, site.survey, named)
    cases, selection = select(whole, replace(request.selection, backends=named))
    in_matrix = {case.engine.backend for case in whole}
    not_run = {
        backend.name: backend.reason or "not selected"
        for backend in site.survey.backends
        if backend.name not in in_matrix or (named and backend.name not in named)
    }
    environment = Environment(
        site.survey.device,
        **site.survey.versions,
        driver=site.gpus[0].driver if site.gpus else "",
        cgcheck=harness.__version__,
    )
    blank = Run(
        format=FORMAT,
        environment=environment,
        incomplete=lost,
        selection=selection,
        strict=request.strict,
        not_checked=_NOT_CHECKED if site.gpus else (*_NOT_CHECKED, _NOT_EMULATED),
        backends_not_run=not_run,
        unused_known_failures=_unused_known(request, matrix, site.survey, named),
        cases=[],
    )
    return Plan(request, site, cases, blank)


def _lost_setups(rows: list[Row], selection: Selection, survey: Survey) -> str:
    """The rest of the matrix can run without them, but not as if it were the whole."""
    lost = []
    for row in rows:
        if (cause := survey.refusals.get(name := row.setup.name)) and row.scenarios:
            if row.scenarios[0].engine:
                raise BadInput(f"scenario {row.scenarios[0].name!r}, on the setup {name}: {cause}")
            if not selection.backends or any(row.takes(b.upper()) for b in selection.backends):
                lost.append(f"the setup {name} cannot be configured: {cause}")
    return "; ".join(lost)


def _unused_known(
    request: Request, matrix: Matrix, survey: Survey, named: tuple[str, ...]
) -> tuple[str, ...]:
    """Judged on the whole matrix: an entry outside the selection is not stale."""
    if not request.known:
        return ()
    cases = cross(place(matrix.rows, (*matrix.scenarios, *request.scenarios)), survey, named)
    absent = {backend.name for backend in survey.backends} - {c.engine.backend for c in cases}
    return unused(request.known, cases, survey.versions["vllm"], absent)
