"""The files under cases/ that say which engines and scenarios make up the matrix."""

from pathlib import Path
from typing import Any, get_args

from msgspec import Struct, field

from harness.documents import read_toml
from harness.scenario import Scenario
from harness.scenario_file import read_scenarios
from harness.spec import GraphConfig, Limits, Setup

_PACKAGE = Path(__file__).resolve().parent
CASES = _PACKAGE / "_cases" if (_PACKAGE / "_cases").is_dir() else _PACKAGE.parent / "cases"
"""A wheel carries the checkout's cases/ inside the package."""


class Row(Struct, frozen=True):
    """A setup, and the engines that are made of it."""

    setup: Setup
    graphs: tuple[GraphConfig, ...]
    only: tuple[str, ...] = ()
    excepted: tuple[str, ...] = ()

    def takes(self, backend: str) -> bool:
        return backend not in self.excepted and (not self.only or backend in self.only)


class Matrix(Struct, frozen=True):
    rows: tuple[Row, ...]
    scenarios: tuple[Scenario, ...]


class _Entry(Struct, forbid_unknown_fields=True):
    name: str
    model: str
    dtype: str = "bfloat16"
    graphs: tuple[GraphConfig, ...] = get_args(GraphConfig)
    only: tuple[str, ...] = ()
    excepted: tuple[str, ...] = field(default=(), name="except")
    options: dict[str, Any] = {}


class _File(Struct, forbid_unknown_fields=True):
    scenarios: list[str]
    limits: Limits
    model: dict[str, dict[str, Any]]
    setup: list[_Entry]


def read_matrix(emulated: bool) -> Matrix:
    file = read_toml(CASES / ("emulated.toml" if emulated else "gpu.toml"), _File, 1)
    rows = []
    for entry in file.setup:
        # TOML has no null.
        model = {k: None if v == "none" else v for k, v in file.model[entry.model].items()}
        setup = Setup(entry.name, model, entry.dtype, file.limits, entry.options)
        rows.append(Row(setup, entry.graphs, entry.only, entry.excepted))
    scenarios = [scenario for name in file.scenarios for scenario in read_scenarios(CASES / name)]
    return Matrix(tuple(rows), tuple(scenarios))
