"""The options that `pytest` and `cgcheck run` have beyond the shared ones."""

import argparse
from pathlib import Path

import pytest

from harness.planning.arguments import LATEST, add_repeated, add_shared_options


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("cgcheck", "cgcheck (pytest's --strict also fails hazards)").addoption
    add_shared_options(add)
    add_repeated(add, "--batch", "SPEC", "run these comma-separated steps, such as 3q1s200,2q1s201")
    add_repeated(add, "--scenarios", "FILE", "run the scenarios of this TOML file")
    add("--results", default=str(LATEST), metavar="DIR", help=f"default: {LATEST}")
    add("--shard-id", type=int, metavar="N", help="run this shard, counted from 0")
    add("--num-shards", type=int, metavar="N", help="split the engines into this many shards")
    add("--cgcheck-run", action="store_true", help=argparse.SUPPRESS)


def results_folder(config: pytest.Config) -> Path:
    return config.invocation_params.dir / Path(config.option.results).expanduser()


def is_strict(config: pytest.Config) -> bool:
    """The option is pytest's own. Since version 9 it sets the ini value of that name."""
    if pytest.version_tuple[0] == 8:
        return bool(config.getoption("strict"))
    return bool(config.getini("strict"))
