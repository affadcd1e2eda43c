"""The options that `pytest` and `cgcheck run` have beyond the shared ones."""

import argparse
from pathlib import Path

import pytest

from harness.planning.arguments import DEBUG_IN_PYTEST, add_run_options


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("cgcheck", "cgcheck (pytest's --strict also fails hazards)").addoption
    add_run_options(add, DEBUG_IN_PYTEST)
    add("--cgcheck-run", action="store_true", help=argparse.SUPPRESS)


def results_folder(config: pytest.Config) -> Path:
    return config.invocation_params.dir / Path(config.option.results).expanduser()


def is_strict(config: pytest.Config) -> bool:
    """The option is pytest's own. Since version 9 it sets the ini value of that name."""
    if pytest.version_tuple[0] == 8:
        return bool(config.getoption("strict"))
    return bool(config.getini("strict"))


def shows_logs(config: pytest.Config) -> bool:
    """pytest's `-s`."""
    return getattr(config.option, "capture", "") in ("no", "tee-sys")
