"""Turn a failure into a script that needs only vLLM, and the text of an issue."""

import argparse

from cgcheck.core.outputs import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 a script shows it, 1 none does, 2 bad input, 3 broken run."
    add = parser.add_argument
    add("results", type=user_path, metavar="RESULTS", help="a result file, or its folder")
    add("case", nargs="?", metavar="CASE", help="its id, or a part of that (default: a small one)")
    add("-o", "--output", type=user_path, required=True, metavar="DIR", help="gets the two files")


def run(options: argparse.Namespace) -> int:
    from cgcheck.repro.command import repro

    return repro(options.results, options.case, options.output)
