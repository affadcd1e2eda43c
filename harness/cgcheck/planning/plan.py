"""Turns the options into the cases that this machine will run."""

import functools
import statistics
from pathlib import Path
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun, unknown
from cgcheck.core.spec import EngineSpec, GraphConfig
from cgcheck.core.survey import Backend, Survey
from cgcheck.planning.cases import backend_names, cross, running_engines, select
from cgcheck.planning.changed.affected import affected
from cgcheck.planning.changed.diff import diff_of
from cgcheck.planning.changed.footprints import read_footprints
from cgcheck.planning.host import Host, assigned_entries, host_matrix
from cgcheck.planning.machine import engines_that_fit, gpus_of_worker, with_overhead
from cgcheck.planning.matrix import Matrix, MatrixEntry, read_matrix
from cgcheck.planning.options import RunOptions
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.planning.selection import Selection, names_engine
from cgcheck.planning.user_matrix import engine_bytes

LEFT_OUT = "is left out here"
_MOST_NAMED = 6


class Plan(Struct, frozen=True, dict=True):
    options: RunOptions
    host: Host
    matrix: Matrix
    selection: Selection
    """With the backends' names as vLLM spells them, and the engines of its shard."""
    every_case: list[PlannedCase]
    cases: list[PlannedCase]
    """Those that are selected."""
    incomplete: str
    """Why a part of the selection cannot be planned."""

    @property
    def to_run(self) -> list[PlannedCase]:
        resumed = set(self.options.resumed)
        return [case for case in self.cases if case.engine.id not in resumed]

    @property
    def workers(self) -> int:
        engines = self._engines.values()
        size = int(statistics.mean(map(self.rank_bytes, engines)))
        ranks = [engine.setup.ranks.count for engine in engines]
        return engines_that_fit(self.host.gpus, size, ranks, queued=True)

    @property
    def workers_for_combinations(self) -> int:
        """Up to every other engine may have been given a second rank."""
        ranks = [2, 1] * self.workers
        return min(self.workers, engines_that_fit(self.host.gpus, self.engine_bytes, ranks, True))

    @functools.cached_property
    def _engines(self) -> dict[str, EngineSpec]:
        return {case.engine.id: case.engine for case in self.cases if not case.unsupported}

    def rank_bytes(self, engine: EngineSpec) -> int:
        """An exploration's engines have the ids of the matrix's, and other limits."""
        planned = self._engines.get(engine.id)
        if planned and planned.setup == engine.setup and (peak := self.host.peaks.get(engine.id)):
            return with_overhead(peak, engine.setup.ranks.count)
        models = self.host.models.shrunk
        model = models.get(engine.setup.name.partition("+")[0]) if len(models) > 1 else None
        return engine_bytes([engine.setup], model) if model else self.engine_bytes

    @property
    def shares_a_gpu(self) -> bool:
        """Some engine has more ranks than there are GPUs with room."""
        gpus = len(gpus_of_worker(self.host.gpus, self.engine_bytes, 0))
        return any(0 < gpus < case.engine.setup.ranks.count for case in self.cases)

    @property
    def engine_bytes(self) -> int:
        """Among many models, each engine waits for the room that its own needs."""
        return engine_bytes([entry.setup for entry in self.matrix.entries], self.host.models.only)

    @property
    def repeat_options(self) -> tuple[str, ...]:
        """Those that any command which repeats a case needs."""
        options, profile = self.options, self.options.selection.profile
        return (
            *([f"--model={options.model.given}"] if options.model else []),
            *(["--trust-remote-code"] if options.model and options.model.code else []),
            *(f"--engine-arg={argument}" for argument in options.selection.engine_args),
            *([] if profile == "gate" else ["--profile", profile]),
            *(f"--known-failures={file}" for file in options.known_files),
            *([] if options.built_in else ["--no-known-failures"]),
            *(["--strict"] if options.strict else []),
            *([] if self.host.gpus else ["--emulate"]),
        )


def make_plan(options: RunOptions, host: Host) -> Plan:
    matrix = host_matrix(options, host.gpus, host.models)
    entries = assigned_entries(options, matrix)
    named = backend_names(options.selection.backends, host.survey)
    selection = replace(options.selection, backends=named)
    broken = _broken_backends(entries, selection, host.survey)
    many = selection.profile == "architectures" and not options.model
    lost = "; ".join([*broken, *(() if many else _lost_setups(entries, selection, host.survey))])
    every_case = cross(entries, host.survey, named)
    try:
        whole = replace(selection, changed=None, shard=None if many else selection.shard)
        whole = replace(whole, engines=host.models.engines or whole.engines)
        cases, selection = select(every_case, whole, options.scenarios)
    except BadInput:
        if broken:  # What the selection misses may be theirs.
            raise BrokenRun("; ".join(broken)) from None
        for setup, why in host.survey.absent.items():
            if any(setup in name.strip().lower().split("/") for name in selection.engines):
                raise BadInput(f"the setup {setup} {LEFT_OUT}, since {why}") from None
        _check_engine_names(selection, entries, host)
        raise
    if many and (shard := options.selection.shard):  # Only its own classes have been shrunk.
        own = tuple(sorted({case.engine.id for case in cases}))
        asked = options.selection.engines
        selection = replace(selection, engines=asked, shard=replace(shard, engines=own))
    if changed := options.selection.changed:
        cases = [case for case in cases if case.engine.id not in changed.skipped]
        selection = replace(selection, changed=changed)
    if options.debug and len(engines := list(running_engines(cases))) > 1:
        raise BadInput(
            f"--debug runs one engine, and the selection has {len(engines)}. Pick one with "
            f"--engine, such as {', '.join(engines[:_MOST_NAMED])}"
        )
    return Plan(options, host, matrix, selection, every_case, cases, lost)


def _check_engine_names(selection: Selection, entries: list[MatrixEntry], host: Host) -> None:
    """Names the part of an `--engine` that is neither a backend, a setup nor a graph mode."""
    choices = [*(entry.setup.name for entry in entries), *get_args(GraphConfig)]
    names = [*choices, *(backend.name for backend in host.survey.backends)]
    for part in (part for engine in selection.engines for part in engine.split("/")):
        if not any(names_engine(part, name) for name in names):
            elsewhere = selection.profile == "gate" and not selection.model
            nightly = read_matrix(not host.gpus, "nightly").entries if elsewhere else ()
            if any(names_engine(part, entry.setup.name) for entry in nightly):
                raise BadInput(f"the setup {part} runs only with --profile nightly")
            raise unknown("setup or graph mode in --engine:", part, choices)


def with_changes_weighed(options: RunOptions, host: Host) -> RunOptions:
    """Settles `--changed`, once for all workers."""
    if options.since is None:
        return options
    cases = make_plan(replace(options, debug=False), host).cases
    package, footprints = Path(host.survey.package), read_footprints(host.survey.environment.device)
    changed = affected(diff_of(package, options.since), package, running_engines(cases), footprints)
    return replace(options, selection=replace(options.selection, changed=changed))


def _broken_backends(entries: list[MatrixEntry], selection: Selection, survey: Survey) -> list[str]:
    """Those that the selection could have had cases of."""
    broken = (backend for backend in survey.backends if backend.broken)
    return [b.complaint for b in broken if any(_selects(selection, b, e) for e in entries)]


def _selects(selection: Selection, backend: Backend, entry: MatrixEntry) -> bool:
    engines = (EngineSpec(backend.name, entry.setup, graphs).id for graphs in entry.graphs)
    taken = entry.takes(backend.name, backend.from_plugin)
    return taken and any(selection.takes_engine(backend.name, engine) for engine in engines)


def _lost_setups(entries: list[MatrixEntry], selection: Selection, survey: Survey) -> list[str]:
    """The rest of the matrix can run without them, but not as if it were the whole."""
    lost = []
    for entry in entries:
        if (cause := survey.refusals.get(name := entry.setup.name)) and entry.scenarios:
            if entry.scenarios[0].engine:
                raise BadInput(
                    f"scenario {entry.scenarios[0].name!r}, on the setup {name}: {cause}"
                )
            if any(_selects(selection, backend, entry) for backend in survey.backends):
                lost.append(f"the setup {name} cannot be configured: {cause}")
    return lost
