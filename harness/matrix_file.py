"""The files under cases/ that say which engines and scenarios make up the matrix."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct, convert, field
from msgspec.structs import asdict

from harness.documents import read_toml
from harness.scenario import Scenario
from harness.scenario_file import read_scenarios
from harness.selection import Profile
from harness.spec import Compiler, GraphConfig, Limits, Setup

_PACKAGE = Path(__file__).resolve().parent
CASES = _PACKAGE / "_cases" if (_PACKAGE / "_cases").is_dir() else _PACKAGE.parent / "cases"
"""A wheel carries the checkout's cases/ inside the package."""


class Row(Struct, frozen=True):
    """A setup, and the engines that are made of it."""

    setup: Setup
    graphs: tuple[GraphConfig, ...]
    only: tuple[str, ...] = ()
    excepted: tuple[str, ...] = ()
    scenarios: tuple[Scenario, ...] = ()

    def takes(self, backend: str) -> bool:
        return backend not in self.excepted and (not self.only or backend in self.only)


class Reach(Struct, frozen=True, forbid_unknown_fields=True):
    """The most that `cgcheck explore` draws."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    cache_tokens: int
    largest_capture: int
    steps_a_scenario: int
    steps_a_round: int


class Matrix(Struct, frozen=True):
    rows: tuple[Row, ...]
    scenarios: tuple[Scenario, ...]
    templates: tuple[Row, ...]
    """The rows of the user's own model, still without it."""
    reach: Reach
    left_out: int = 0
    """How many scenarios do not fit the user's model or engine arguments."""


class _Entry(Struct, forbid_unknown_fields=True):
    name: str = ""
    model: str | None = None
    dtype: str = "bfloat16"
    gate: tuple[GraphConfig, ...] = ()
    nightly: tuple[GraphConfig, ...] = ()
    """Beyond those of the gate."""
    only: tuple[str, ...] = ()
    excepted: tuple[str, ...] = field(default=(), name="except")
    gate_except: tuple[str, ...] = ()
    limits: dict[str, Any] = {}
    options: dict[str, Any] = {}
    drafts: int = 0
    drafter: str | None = None
    compiler: Compiler = "none"
    own_scheduler: bool = False
    recurrent: str | None = None
    sinks: bool = False


class _File(Struct, forbid_unknown_fields=True):
    scenarios: list[str]
    limits: Limits
    explore: Reach
    model: dict[str, dict[str, Any]]
    setup: list[_Entry]
    own_model: list[_Entry]
    nightly_scenarios: list[str] = []


def read_matrix(emulated: bool, profile: Profile = "gate") -> Matrix:
    """The rows have no scenarios yet."""
    file = read_toml(CASES / ("emulated.toml" if emulated else "gpu.toml"), _File, 1)
    nightly = profile == "nightly"
    rows, templates = (tuple(_rows(e, file, nightly)) for e in (file.setup, file.own_model))
    names = file.scenarios + (file.nightly_scenarios if nightly else [])
    scenarios = [scenario for name in names for scenario in read_scenarios(CASES / name)]
    return Matrix(rows, tuple(scenarios), templates, file.explore)


def _rows(entries: list[_Entry], file: _File, nightly: bool) -> Iterator[Row]:
    for entry in entries:
        if graphs := entry.gate + (entry.nightly if nightly else ()):
            only = (entry.recurrent,) if entry.recurrent else entry.only
            excepted = entry.excepted + (() if nightly else entry.gate_except)
            yield Row(_setup(entry, file), graphs, only, excepted)


def _setup(entry: _Entry, file: _File) -> Setup:
    return Setup(
        entry.name,
        _model(entry.model, file) if entry.model else {},
        entry.dtype,
        convert(asdict(file.limits) | entry.limits, Limits),
        entry.options,
        entry.drafts,
        _model(entry.drafter, file) if entry.drafter else None,
        entry.compiler,
        entry.own_scheduler,
        entry.recurrent,
        entry.sinks,
    )


def _model(name: str, file: _File) -> dict[str, Any]:
    """`like` names a model whose values it starts from. TOML has no null, so "none" is that."""
    values = dict(file.model[name])
    base = _model(values.pop("like"), file) if "like" in values else {}
    return base | {key: None if value == "none" else value for key, value in values.items()}
