"""Run the matrix; `cgcheck run --help` lists the options."""

import argparse
import os
from pathlib import Path

from cgcheck.core.secrets import hidden_words
from cgcheck.planning.arguments import DEBUG_IN_PYTEST, add_run_options, attach_paths

_EXAMPLES = """examples:
  cgcheck run --backend FLASH_ATTN
  cgcheck run --backend FLASH_ATTN --engine llama/FULL --batch 3q1s200,2q1s201 --debug
  cgcheck run --model ./my-model --engine-arg kv_cache_dtype=fp8
  cgcheck run --changed origin/main

Exit status: 0 passed, 1 a case failed, 2 interrupted, 3 broken run, 4 bad input.
A serve line goes to `cgcheck diagnose`. `pytest --help` lists more options that apply."""


def run(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        _help().print_help()
        return 0
    import pytest

    from cgcheck.planning.matrix import CASES

    workers = [] if any(a.startswith(("--tx", "no:xdist")) for a in arguments) else ["-n", "auto"]
    # The settings and conftest.py of the user's folder are not meant for this run.
    # Each path is attached to its option, because xdist sends no bare path through a gateway.
    isolated = [
        *("-p", "cgcheck.plugin", "--cgcheck-run", f"--config-file={os.devnull}"),
        *(f"--rootdir={CASES}", f"--confcutdir={CASES}", "--noconftest"),
        *("--import-mode=importlib", "--assert=plain"),
        *("-o", f"cache_dir={Path('.pytest_cache').resolve()}"),
    ]
    own = [DEBUG_IN_PYTEST if argument == "--debug" else argument for argument in arguments]
    return pytest.main([*isolated, *workers, *attach_paths(hidden_words(own))])


def _help() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cgcheck run",
        "cgcheck run [options]",
        "Runs each backend eagerly and under CUDA graphs, and compares what they compute.",
        _EXAMPLES,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 32, 100),
        add_help=False,
    )
    add_run_options(parser.add_argument)
    add = parser.add_argument_group("from pytest").add_argument
    add("--strict", action="store_true", help="hazards fail too")
    add("-n", metavar="N", help="engines at once (default: all that fit)")
    add("-s", action="store_true", help="show what the engines print, after each case")
    add("-x", action="store_true", help="stop at the first failure")
    add("-k", metavar="EXPRESSION", help="only the cases whose ids match")
    add("--collect-only", action="store_true", help="list the cases, and run none")
    add("--junitxml", metavar="FILE", help="also write JUnit XML")
    return parser
