"""Turns a request into the cases that this machine will run."""

from msgspec import Struct
from msgspec.structs import replace

import harness
from harness.errors import BadInput
from harness.matrix import PlannedCase, backend_names, cross, select
from harness.matrix_file import Matrix, Row
from harness.placement import place
from harness.plugin.options import Request
from harness.plugin.site import Site, placed_rows, site_matrix
from harness.report.text import counted
from harness.results.known import Known, unused
from harness.results.run import FORMAT, Environment, Run
from harness.selection import Selection
from harness.spec import Claim
from harness.survey import Survey
from harness.tailor import engine_bytes

_NOT_CHECKED = (
    "tensor, pipeline, data and context parallelism",
    "LoRA, multimodal and encoder models",
    "sampling",
)
_NOT_EMULATED = "compiled kernels, streams and GPU memory (see docs/emulation.md)"


class Plan(Struct, frozen=True):
    request: Request
    site: Site
    cases: list[PlannedCase]
    blank: Run
    """The result file, before any case has run."""
    engine_bytes: int

    @property
    def known(self) -> list[Known]:
        return [e for e in self.request.known if e.holds_for(self.blank.environment.vllm)]

    @property
    def run_options(self) -> tuple[str, ...]:
        """Those that any command which repeats a case needs."""
        request, profile = self.request, self.request.selection.profile
        return (
            *([f"--model={request.model.given}"] if request.model else []),
            *(["--trust-remote-code"] if request.model and request.model.code else []),
            *(f"--engine-arg={argument}" for argument in request.selection.engine_args),
            *([] if profile == "gate" else ["--profile", profile]),
            *(["--strict"] if request.strict else []),
            *([] if self.site.gpus else ["--emulate"]),
        )


def make_plan(request: Request, site: Site) -> Plan:
    matrix = site_matrix(request, site.gpus, site.model)
    rows = placed_rows(request, matrix)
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
        shrunk=site.model.changes if site.model else (),
        not_checked=_not_checked(
            site, 0 if request.scenarios or selection.only else matrix.left_out
        ),
        declared=_declared(whole, site.survey, not_run),
        backends_not_run=not_run,
        unused_known_failures=_unused_known(request, matrix, site.survey, named),
        cases=[],
    )
    return Plan(request, site, cases, blank, engine_bytes(matrix, site.model))


def _declared(
    cases: list[PlannedCase], survey: Survey, not_run: dict[str, str]
) -> dict[str, tuple[Claim, ...]]:
    used = {(case.engine.backend, case.engine.setup.name) for case in cases}
    return {
        b.name: tuple(dict.fromkeys(o.claim for o in b.offers if (b.name, o.setup) in used))
        for b in survey.backends
        if b.name not in not_run
    }


def _not_checked(site: Site, left_out: int) -> tuple[str, ...]:
    return (
        *_NOT_CHECKED,
        *([] if site.gpus else [_NOT_EMULATED]),
        *(f"the setup {name}, since {why}" for name, why in site.survey.too_new.items()),
        *([f"{counted(left_out, 'scenario')} beyond these engines' limits"] if left_out else []),
    )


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
    if not request.known or request.selection.tailored:
        return ()
    cases = cross(place(matrix.rows, (*matrix.scenarios, *request.scenarios)), survey, named)
    absent = {backend.name for backend in survey.backends} - {c.engine.backend for c in cases}
    return unused(request.known, cases, survey.versions["vllm"], absent)
