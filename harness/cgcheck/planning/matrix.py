"""The files under cases/ that say which engines and scenarios make up the matrix."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from cgcheck.core.files import read_toml
from cgcheck.core.limits import Limits
from cgcheck.core.spec import GraphConfig, Setup
from cgcheck.planning.selection import Profile
from cgcheck.scenarios.file import read_scenarios
from cgcheck.scenarios.scenario import Scenario

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped_folder(name: str) -> Path:
    """A folder at the top of a checkout, which a wheel carries inside the package."""
    return inside if (inside := _PACKAGE / f"_{name}").is_dir() else _PACKAGE.parents[1] / name


CASES = shipped_folder("cases")


class MatrixEntry(Struct, frozen=True):
    """A setup, and the engines that are made of it."""

    setup: Setup
    graphs: tuple[GraphConfig, ...]
    only: tuple[str, ...] = ()
    excepted: tuple[str, ...] = ()
    scenarios: tuple[Scenario, ...] = ()
    few: tuple[str, ...] = ()
    """If any, the only ones of the matrix's own scenarios that it runs unasked."""

    def takes(self, backend: str) -> bool:
        return backend not in self.excepted and (not self.only or backend in self.only)


class ExploreLimits(Limits, frozen=True):
    """The most that `cgcheck explore` draws."""

    steps_a_scenario: int = 1
    steps_a_round: int = 1
    features: tuple[str, ...] = ()


class TwinLimits(Limits, frozen=True):
    """The most that a twin of `cgcheck diagnose` keeps."""

    captured: int = 2
    """How many sizes."""


class Matrix(Struct, frozen=True):
    entries: tuple[MatrixEntry, ...]
    scenarios: tuple[Scenario, ...]
    templates: tuple[MatrixEntry, ...]
    """The entries of the user's own model, still without it."""
    explore: ExploreLimits
    diagnose: TwinLimits
    few: tuple[str, ...]
    """The names of the scenarios for engines whose steps are slow."""
    left_out: int = 0
    """How many scenarios do not fit the user's model or engine arguments."""


class _SetupTable(Setup, frozen=True, forbid_unknown_fields=True):
    model: Any = None
    drafter: Any = None
    """In the file, both are names of models."""
    gate: tuple[GraphConfig, ...] = ()
    nightly: tuple[GraphConfig, ...] = ()
    """Beyond those of the gate."""
    only: tuple[str, ...] = ()
    excepted: tuple[str, ...] = field(default=(), name="except")
    gate_except: tuple[str, ...] = ()
    few_scenarios: tuple[Profile, ...] = ()


class _File(Struct, forbid_unknown_fields=True):
    scenarios: list[str]
    limits: Limits
    explore: ExploreLimits
    diagnose: TwinLimits
    model: dict[str, dict[str, Any]]
    setup: list[_SetupTable]
    user_model: list[_SetupTable]
    nightly_scenarios: list[str] = []
    few_scenarios: tuple[str, ...] = ()


def read_matrix(emulated: bool, profile: Profile = "gate") -> Matrix:
    """The entries have no scenarios yet."""
    file = read_toml(CASES / ("emulated.toml" if emulated else "gpu.toml"), _File, 1)
    nightly = profile == "nightly"
    entries, templates = (tuple(_entries(e, file, nightly)) for e in (file.setup, file.user_model))
    names = file.scenarios + (file.nightly_scenarios if nightly else [])
    scenarios = [scenario for name in names for scenario in read_scenarios(CASES / name)]
    return Matrix(
        entries, tuple(scenarios), templates, file.explore, file.diagnose, file.few_scenarios
    )


def _entries(tables: list[_SetupTable], file: _File, nightly: bool) -> Iterator[MatrixEntry]:
    for table in tables:
        if graphs := table.gate + (table.nightly if nightly else ()):
            only = (table.recurrent,) if table.recurrent else table.only
            excepted = table.excepted + (() if nightly else table.gate_except)
            profile = "nightly" if nightly else "gate"
            few = file.few_scenarios if profile in table.few_scenarios else ()
            yield MatrixEntry(_setup(table, file), graphs, only, excepted, few=few)


def _setup(table: _SetupTable, file: _File) -> Setup:
    setup = Setup(**{name: getattr(table, name) for name in Setup.__struct_fields__})
    model, drafter = (
        name and _model(file.model[name], file) for name in (table.model, table.drafter)
    )
    limits = file.limits.changed_by(table.limits)
    setup = replace(setup, has_piecewise_engine="PIECEWISE" in (table.gate or table.nightly))
    return replace(setup, model=model or {}, drafter=drafter, limits=limits)


def _model(table: dict[str, Any], file: _File) -> dict[str, Any]:
    """`like` names a model whose values it starts from. TOML has no null, so "none" is that."""
    values: Any = {k: _model(v, file) if isinstance(v, dict) else v for k, v in table.items()}
    base = _model(file.model[values.pop("like")], file) if "like" in values else {}
    return base | {key: None if value == "none" else value for key, value in values.items()}
