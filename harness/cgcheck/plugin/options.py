"""The options that `pytest` and `cgcheck run` have beyond the shared ones."""

import argparse
import difflib
from pathlib import Path

import pytest

from cgcheck.core.engine_changes import in_its_place
from cgcheck.planning.arguments import DEBUG_IN_PYTEST, add_run_options
from cgcheck.results.run import result_file


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("cgcheck", "cgcheck (pytest's --strict also fails hazards)").addoption
    add_run_options(add, DEBUG_IN_PYTEST)
    add("--cgcheck-run", action="store_true", help=argparse.SUPPRESS)


def results_folder(config: pytest.Config) -> Path:
    return config.invocation_params.dir / Path(config.option.results).expanduser()


def earlier_results(config: pytest.Config) -> list[Path]:
    here = config.invocation_params.dir
    return [result_file(here / Path(given).expanduser()) for given in config.option.resume]


def is_strict(config: pytest.Config) -> bool:
    """The option is pytest's own. Since version 9 it sets the ini value of that name."""
    if pytest.version_tuple[0] == 8:
        return bool(config.getoption("strict"))
    return bool(config.getini("strict"))


def shows_logs(config: pytest.Config) -> bool:
    """pytest's `-s`."""
    return getattr(config.option, "capture", "") in ("no", "tee-sys")


def why_no_option(flag: str) -> str:
    """Most are vLLM's own flags, or slips."""
    own: list[str] = []
    add_run_options(lambda name, **_: own.append(name))
    if close := difflib.get_close_matches(flag, own, n=1, cutoff=0.85):
        return f"there is no option {flag}; did you mean {close[0]}?"
    name = flag.lstrip("-").replace("-", "_")
    instead = in_its_place(name) or f"if it is vLLM's, write --engine-arg {name}=VALUE"
    return (
        f"there is no option {flag}; {instead.replace('`engine.', '`--engine-arg ')}. "
        "`cgcheck diagnose -- vllm serve ...` takes a whole serve line"
    )
