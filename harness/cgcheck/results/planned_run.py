"""The result file of a plan, before any case has run."""

from collections import defaultdict
from operator import attrgetter

from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.unused import Elsewhere, unused
from cgcheck.core.ranks import OPTIONS
from cgcheck.core.text import abridged, counted
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.cases import cross
from cgcheck.planning.matrix import Matrix, read_matrix
from cgcheck.planning.plan import Plan
from cgcheck.process.variables import replaces_the_allocator
from cgcheck.results.run import FORMAT, Run
from cgcheck.scenarios.scenario import slug_of

_NOT_CHECKED = (
    "micro-batches and KV connectors other than offloading, which `diagnose --real` takes",
    "audio and video encoders",
    "sampling",
)
_FEATURES = {
    "LoRA": attrgetter("adapters"),
    "KV offloading": attrgetter("has_connector"),
    "expert load balancing": attrgetter("balances_experts"),
}
_SHARING = "custom all-reduce, symmetric memory and links between GPUs, since ranks share a GPU"
_ALLOCATOR = "the allocator cudaMallocAsync, since it cannot list its blocks"
_NOT_EMULATED = "compiled kernels, streams and GPU memory, since this run is emulated"


def planned_run(plan: Plan) -> Run:
    host, named = plan.host, plan.selection.backends
    used = {(case.engine.backend, case.engine.setup.name) for case in plan.every_case}
    in_matrix = {backend for backend, _ in used}
    declared, not_run = {}, {}
    for backend in host.survey.backends:
        if backend.name in in_matrix and (backend.name in named or not named):
            levels = (a.graph_support for a in backend.accepted if (backend.name, a.setup) in used)
            declared[backend.name] = tuple(dict.fromkeys(levels))
        else:
            not_run[backend.name] = backend.reason or "not selected"
    return Run(
        format=FORMAT,
        environment=host.survey.environment,
        incomplete=plan.incomplete,
        selection=plan.selection,
        strict=plan.options.strict,
        shrunk=only.changes if (only := host.models.only) else (),
        architectures_not_run=_architectures_not_run(plan),
        not_checked=_not_checked(plan),
        declared=declared,
        whole_grid=not (plan.selection.narrows_backends or plan.selection.changes_engines),
        backends_not_run=not_run,
        unused_known_failures=_unused_known(plan),
        new_in_vllm=host.new_in_vllm,
        cases=[],
    )


def _architectures_not_run(plan: Plan) -> dict[str, str]:
    if plan.selection.profile != "architectures":
        return {}
    found = {slug_of(name): why for name, why in plan.host.models.refused.items()}
    running = {c.engine.setup.name.partition("+")[0] for c in plan.every_case if not c.unsupported}
    refusals = {name.partition("+")[0]: why for name, why in plan.host.survey.refusals.items()}
    for name in plan.host.models.shrunk.keys() - running:
        found[name] = refusals.get(name, "no backend here takes it, or no scenario fits it")
    return dict(sorted(found.items()))


def _not_checked(plan: Plan) -> tuple[str, ...]:
    left_out = 0 if plan.options.scenarios or plan.selection.only else plan.matrix.left_out
    selected = set(plan.selection.scenarios)
    idle = ", ".join(s.name for s in plan.options.scenarios if s.slug not in selected)
    return (
        *([f"the scenarios that no selected engine takes ({abridged(idle, 400)})"] if idle else []),
        *(
            name
            for name, has in _FEATURES.items()
            if not any(has(c.engine.setup) for c in plan.cases)
        ),
        *_lacking_parallelism(plan),
        *([_SHARING] if plan.shares_a_gpu else []),
        *_NOT_CHECKED,
        *([] if plan.host.gpus else [_NOT_EMULATED]),
        *_absent_setups(plan),
        *([_ALLOCATOR] if plan.host.gpus and replaces_the_allocator() else []),
        *([f"{counted(left_out, 'scenario')} beyond these engines' limits"] if left_out else []),
    )


def _absent_setups(plan: Plan) -> list[str]:
    by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for name, why in plan.host.survey.absent.items():
        by_reason[why].append(name)
    return [
        f"the setup{'s' if len(names) > 1 else ''} {', '.join(names)}, since {why}"
        for why, names in by_reason.items()
    ]


def _lacking_parallelism(plan: Plan) -> list[str]:
    used = {case.engine.setup.ranks for case in plan.cases}
    lacking = [kind for kind in OPTIONS if all(getattr(ranks, kind) == 1 for ranks in used)]
    return [f"{', '.join(lacking).replace('_', ' ')} parallelism"] if lacking else []


def _unused_known(plan: Plan) -> tuple[str, ...]:
    """The user's entries that cannot match. One that is outside the selection is not stale."""
    own = [bug for bug in plan.options.known if not bug.built_in]
    if not own or plan.selection.changes_engines:
        return ()
    matrix, survey = plan.matrix, plan.host.survey
    entries = assign_scenarios(matrix.entries, (*matrix.scenarios, *plan.options.scenarios))
    cases = cross(entries, survey, plan.selection.backends)
    absent = {backend.name for backend in survey.backends} - {c.engine.backend for c in cases}
    on_a_gpu = read_matrix(False, "nightly")
    later = {each.slug for each in on_a_gpu.scenarios} - {each.slug for each in matrix.scenarios}
    nightly = on_a_gpu if plan.host.gpus else read_matrix(True, "nightly")
    elsewhere = Elsewhere(absent, _nightly_only(plan, nightly), later)
    return unused(own, cases, InstalledVllm(survey.environment, survey.package), elsewhere)


def _nightly_only(plan: Plan, whole: Matrix) -> set[str]:
    """The engines that the gate leaves out. Whether vLLM accepts them has not been surveyed."""
    nightly, gate = (
        {
            f"{backend.name}/{entry.setup.name}/{graphs}"
            for entry in matrix.entries
            for backend in plan.host.survey.backends
            for graphs in entry.graphs
            if entry.takes(backend.name, backend.from_plugin)
        }
        for matrix in (whole, plan.matrix)
    )
    return nightly - gate if plan.selection.profile == "gate" else set()
