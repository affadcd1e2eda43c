"""The files under cases/ that say which engines and scenarios make up the matrix."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from cgcheck.core.errors import choose
from cgcheck.core.features import FEATURES, explored_features, with_features
from cgcheck.core.files import read_toml
from cgcheck.core.limits import Limits
from cgcheck.core.spec import GraphConfig, Setup, merged
from cgcheck.planning.selection import Profile
from cgcheck.scenarios.file import read_scenarios
from cgcheck.scenarios.scenario import Scenario

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped_folder(name: str) -> Path:
    """A folder at the top of a checkout, which a wheel carries inside the package."""
    return inside if (inside := _PACKAGE / f"_{name}").is_dir() else _PACKAGE.parents[1] / name


CASES = shipped_folder("cases")
PAIRS = CASES / "pairs.toml"


class MatrixEntry(Struct, frozen=True):
    """A setup, and the engines that are made of it."""

    setup: Setup
    graphs: tuple[GraphConfig, ...]
    only: tuple[str, ...] = ()
    excepted: tuple[str, ...] = ()
    scenarios: tuple[Scenario, ...] = ()
    few: tuple[str, ...] = ()
    """If any, the only ones of the matrix's own scenarios that it runs unasked."""

    grid: tuple[str, ...] = ()
    """The names of the scenarios that fill the modes for which a backend has no engine."""
    grid_scenarios: tuple[Scenario, ...] = ()
    """Those of them that it can run, or the ones that the user has asked for."""
    profile: Profile = "gate"
    gate: tuple[GraphConfig, ...] = ()
    gate_except: tuple[str, ...] = ()
    open_to_plugins: bool = False
    """Its `only` saves time, and does not mean that it is about those backends."""

    def in_the_gate(self, backend: str) -> bool:
        return bool(self.gate) and backend not in self.gate_except

    def takes(self, backend: str, from_plugin: bool = False) -> bool:
        if backend in self.excepted or (self.profile == "gate" and backend in self.gate_except):
            return False
        return not self.only or backend in self.only or (from_plugin and self.open_to_plugins)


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
    of_other_kinds: tuple[Scenario, ...]
    """The scenarios for pooling models and encoder-decoders."""
    left_out: int = 0
    """How many scenarios do not fit the user's model or engine arguments."""


class _Engines(Struct):
    """The keys of a setup's table that say which engines are made of it."""

    gate: tuple[GraphConfig, ...] = ()
    nightly: tuple[GraphConfig, ...] = ()
    """Beyond those of the gate."""
    only: tuple[str, ...] = ()
    excepted: tuple[str, ...] = field(default=(), name="except")
    gate_except: tuple[str, ...] = ()
    few_scenarios: tuple[Profile, ...] = ()


_Tables = dict[str, dict[str, Any]]
_ABOUT_ENGINES = set(_Engines.__struct_encode_fields__)


class _File(Struct, forbid_unknown_fields=True):
    scenarios: list[str]
    limits: Limits
    explore: ExploreLimits
    diagnose: TwinLimits
    setup: _Tables
    user_model: _Tables
    architecture: _Tables
    model: _Tables = {}
    """Changes to those of models.toml."""
    dtype: str = "bfloat16"
    nightly_scenarios: list[str] = []
    few_scenarios: tuple[str, ...] = ()
    grid_scenarios: tuple[str, ...] = ()


class PairCover(Struct, forbid_unknown_fields=True):
    """The generated setups that give nightly every pair of features."""

    setup: _Tables = {}
    refused: dict[str, dict[str, str]] = {}
    """By family of backends, why each other feature or pair cannot run."""


def read_matrix(emulated: bool, profile: Profile = "gate") -> Matrix:
    """The entries have no scenarios yet."""
    file = read_toml(CASES / "gpu.toml", _File, 1)
    if emulated:
        file = _inheriting(read_toml(CASES / "emulated.toml", _File, 1), file.setup)
    elif profile == "nightly":
        file = replace(file, setup=file.setup | read_toml(PAIRS, PairCover, 0).setup)
    models = merged(read_toml(CASES / "models.toml", _Tables, 0), file.model)
    own = file.architecture if profile == "architectures" else file.user_model
    entries, templates = (tuple(_entries(t, file, models, profile)) for t in (file.setup, own))
    if profile == "architectures":  # The grid's scenarios, with no engine for each mode.
        templates = tuple(replace(each, few=each.grid, grid=()) for each in templates)
    names = file.scenarios + (file.nightly_scenarios if profile == "nightly" else [])
    scenarios = [scenario for name in names for scenario in read_scenarios(CASES / name)]
    explore = replace(file.explore, features=explored_features(emulated))
    others, few = tuple(read_scenarios(CASES / "scenarios/kinds.toml")), file.few_scenarios
    scenarios += others if profile == "nightly" else ()
    return Matrix(entries, tuple(scenarios), templates, explore, file.diagnose, few, others)


def setup_of_model(name: str) -> Setup:
    """A model of models.toml, without features, as a GPU runs it."""
    file, models = (
        read_toml(CASES / "gpu.toml", _File, 1),
        read_toml(CASES / "models.toml", _Tables, 0),
    )
    plain = Setup(name, dtype=file.dtype, limits=file.limits, has_piecewise_engine=False)
    return _setup(plain, {"model": name}, models)


@functools.cache
def architecture_tables() -> _Tables:
    """By class, what the defaults of its config class lack."""
    models = read_toml(CASES / "models.toml", _Tables, 0)
    tables = read_toml(CASES / "architectures.toml", _Tables, 0)
    configs = ((name, _model(table, models | tables)) for name, table in tables.items())
    return {name: {k: v for k, v in config.items() if k != "setup"} for name, config in configs}


def _inheriting(file: _File, others: _Tables) -> _File:
    """A setup without a model is the other file's of that name, with engines of its own."""

    def base(name: str) -> dict[str, Any]:
        return {key: value for key, value in others[name].items() if key not in _ABOUT_ENGINES}

    setups = {n: own if "model" in own else merged(base(n), own) for n, own in file.setup.items()}
    return replace(file, setup=setups)


def _entries(
    tables: _Tables, file: _File, models: _Tables, profile: Profile
) -> Iterator[MatrixEntry]:
    nightly = profile == "nightly"
    for name, table in tables.items():
        engines = msgspec.convert(table, _Engines)
        if graphs := engines.gate + (engines.nightly if nightly else ()):
            pieces = "PIECEWISE" in (engines.gate or engines.nightly)
            plain = Setup(name, dtype=file.dtype, limits=file.limits, has_piecewise_engine=pieces)
            setup = _setup(plain, table, models)
            kinds = {FEATURES[name].kind for name in table.get("features", ())}
            yield MatrixEntry(
                setup,
                graphs,
                only=(setup.recurrent,) if setup.recurrent else engines.only,
                excepted=engines.excepted,
                few=file.few_scenarios if profile in engines.few_scenarios else (),
                grid=file.grid_scenarios,
                profile=profile,
                gate=engines.gate,
                gate_except=engines.gate_except,
                open_to_plugins=not (setup.recurrent or setup.must_fuse or "kernel" in kinds),
            )


def _setup(plain: Setup, table: dict[str, Any], models: _Tables) -> Setup:
    """The model and what it brings along, then the features, then the table's other keys."""
    own = {key: value for key, value in table.items() if key not in _ABOUT_ENGINES}
    model = _model(models[own.pop("model")], models) if "model" in own else {}
    setup = _changed(plain, model.pop("setup", {}) | {"model": model})
    features = [choose("feature", name, FEATURES) for name in own.pop("features", ())]
    return _changed(with_features(setup, features), own)


def _changed(setup: Setup, table: dict[str, Any]) -> Setup:
    typed = msgspec.convert(table, Setup)
    changes = {choose("key", key, Setup.__struct_fields__): getattr(typed, key) for key in table}
    return setup.changed(changes | {"limits": setup.limits.changed_by(typed.limits)})


def _model(table: dict[str, Any], models: _Tables) -> dict[str, Any]:
    """`like` names a model whose values it starts from. TOML has no null, so "none" is that."""
    values: Any = {k: _model(v, models) if isinstance(v, dict) else v for k, v in table.items()}
    base = _model(models[values.pop("like")], models) if "like" in values else {}
    return merged(base, {key: None if value == "none" else value for key, value in values.items()})
