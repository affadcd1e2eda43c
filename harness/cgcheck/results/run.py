"""results.json: one run's environment and the verdict of each case."""

import operator
from collections import Counter
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.core.files import read_json, write_atomically
from cgcheck.core.finding import Check, Finding
from cgcheck.core.known import BugMet
from cgcheck.core.secrets import hidden, masked
from cgcheck.core.spec import GraphSupport, Mode
from cgcheck.core.step import BatchKind
from cgcheck.core.survey import Environment
from cgcheck.planning.selection import Selection
from cgcheck.results.stale import FILE_NAME, STALE, why_stale

FORMAT = 1
Verdict = Literal["pass", "fail", "known", "unsupported", "error"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


class StepErrors(Struct, frozen=True, forbid_unknown_fields=True):
    """The worst error of each request in one step."""

    step: str
    requests: tuple[int, ...]
    errors: tuple[float, ...]


class Case(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    id: str
    backend: str
    mode: Mode
    batch: BatchKind
    padded: bool | None
    """None if the last step never ran."""
    verdict: Verdict
    findings: tuple[Finding, ...]
    reason: str = ""
    error: float | None = None
    """The largest row error of any step, against any truth."""
    repeat: tuple[str, ...] = ()
    """The arguments of `cgcheck run` that repeat the case. Quoted only when they are shown."""
    errors: tuple[StepErrors, ...] = ()
    checks: tuple[Check, ...] = ()
    """Those that ran whole, on every step that they apply to."""
    steps: int = 0
    """Of a watched server, how many of its steps the case stands for."""
    reruns: int = 0
    """How many of those were compared with a rerun."""
    log: str = ""
    """Of a failure or an error, the file with all that its engine has printed."""
    dump: str = ""
    """The file with the failing step's tensors."""
    waived: dict[Check, str] = {}
    """Why each other check did not."""
    bugs: tuple[BugMet, ...] = ()
    refusal: str = ""
    """What the backend or the model raised as it was made, though vLLM had accepted the setup."""
    tolerance: float | None = None
    """The one that `error` was held to, unless it is its engine's `tolerance`."""

    @property
    def engine(self) -> str:
        return self.id.strip().rpartition("/")[0]

    @property
    def key(self) -> str:
        return self.id.strip().lower()


class Address(Struct, frozen=True, forbid_unknown_fields=True):
    """A metadata tensor's `data_ptr`, in the replay that says the most about it."""

    layer: str
    field: str
    mode: Mode
    captured: str
    replayed: str
    read: bool
    """The replayed graph holds the captured address."""

    @property
    def stable(self) -> bool:
        return self.captured == self.replayed


class EngineRecord(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    graph_support: GraphSupport = msgspec.field(name="claim")
    resolved_graphs: str
    noise: float
    tolerance: float
    stable: tuple[str, ...] = ()
    """The metadata tensors that were at their captured address in every replay."""
    moving: tuple[str, ...] = ()
    eager_tolerance: float | None = None
    solo_tolerance: float | None = None
    no_reference: str = ""
    """Why Transformers did not judge it. `noise` and `tolerance` are then the solo truth's."""
    ranks: int = 1
    gpus: int | None = None
    """With fewer than it has ranks, they share."""
    kernels: tuple[str, ...] = ()
    addresses: tuple[Address, ...] = ()
    overrides: dict[str, str] = {}
    """The settings that cgcheck has changed from vLLM's own choice, with their values."""
    drafter: bool = False
    """A drafter with a model has replayed a FULL graph."""
    builders: tuple[str, ...] = ()
    """The qualified names of the metadata builders that it made."""
    captures: tuple[str, ...] = ()
    """Those of the functions that captured the graphs which it replayed."""
    patched: bool = False
    """It starts only with a known bug's patch, so all of this was seen with the patch."""

    @property
    def backend(self) -> str:
        return self.id.partition("/")[0].strip().upper()


class Run(Struct, kw_only=True, forbid_unknown_fields=True):
    format: int
    environment: Environment
    incomplete: str = ""
    """Why not every selected case has a verdict."""
    selection: Selection = Selection()
    strict: bool = False
    shrunk: tuple[str, ...] = ()
    """How the user's own model was changed."""
    not_checked: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    """What `diagnose` or `watch` tells its user to do next."""
    declared: dict[str, tuple[GraphSupport, ...]] = {}
    """Each backend's graph support, which may depend on the setup."""
    whole_grid: bool = False
    """The run must fill every cell of its backends' grids."""
    backends_not_run: dict[str, str] = {}
    architectures_not_run: dict[str, str] = {}
    """Under that profile, why a class has no engine."""
    unused_known_failures: tuple[str, ...] = ()
    new_in_vllm: tuple[str, ...] = ()
    """The builders and captures of its vLLM that no setup is known to reach."""
    resumed: tuple[str, ...] = ()
    """The engines whose verdicts `--resume` has taken from an earlier run."""
    engines: list[EngineRecord] = []
    cases: list[Case]

    def count(self) -> Counter[Verdict]:
        return self.tally("verdict")

    def tally(self, *fields: str) -> Counter[Any]:
        """How many cases have each combination of values. It is far quicker than a loop."""
        return Counter(map(operator.attrgetter(*fields), self.cases))


def result_file(path: Path) -> Path:
    """`path` is a result file, or the folder that holds it."""
    return path / FILE_NAME if path.is_dir() else path


def read_run(path: Path) -> Run:
    file = result_file(path)
    run = _without_secrets(read_json(file, Run, FORMAT))
    seen: dict[str, int] = {}
    for index, case in enumerate(run.cases):
        if (first := seen.setdefault(case.key, index)) != index:
            raise BadInput(f"{file}: `$.cases[{index}]` has the id of `$.cases[{first}]`")
    stale = why_stale(file.parent) if file.name == FILE_NAME else ""
    return replace(run, incomplete=stale) if stale else run


def _without_secrets(run: Run) -> Run:
    """Earlier releases saved `--engine-arg` as it was given, and reports would show its secrets."""
    if (arguments := hidden(run.selection.engine_args)) == run.selection.engine_args:
        return run

    def cleaned(case: Case) -> Case:
        findings = (replace(f, message=masked(f.message), log=masked(f.log)) for f in case.findings)
        case = replace(case, findings=tuple(findings), repeat=hidden(case.repeat))
        return replace(case, reason=masked(case.reason), refusal=masked(case.refusal))

    return replace(
        run,
        incomplete=masked(run.incomplete),
        selection=replace(run.selection, engine_args=arguments),
        backends_not_run={name: masked(why) for name, why in run.backends_not_run.items()},
        cases=list(map(cleaned, run.cases)),
    )


def write_run(folder: Path, run: Run) -> None:
    """A line for each case, in a fixed order, so that git can show what a baseline changed."""
    members = []
    for key, value in msgspec.structs.asdict(run).items():
        if isinstance(value, list) and value:
            items = sorted(value, key=lambda item: item.id)
            text = b"[\n" + b",\n".join(map(msgspec.json.encode, items)) + b"\n]"
        else:
            text = msgspec.json.format(msgspec.json.encode(value), indent=1)
        members.append(b'"%b": %b' % (key.encode(), text))
    write_atomically(folder / FILE_NAME, b"{\n" + b",\n".join(members) + b"\n}\n")
    (folder / STALE).unlink(missing_ok=True)
