"""Print the known-failure entries that would let a run's failures through."""

import argparse
import sys

import msgspec
import tomli_w

from cgcheck.core.errors import BadInput, Status
from cgcheck.core.outputs import user_path
from cgcheck.core.text import counted, printable
from cgcheck.results.lookup import wrong_cases
from cgcheck.results.run import read_run
from cgcheck.results.suggest import entries_for, faults_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Append them to the file that you give to --known-failures."
    add = parser.add_argument
    add("results", type=user_path, metavar="RESULTS", help="a result file, or its folder")
    add(
        "case", nargs="?", metavar="CASE", help="its id, or a part of that (default: all that fail)"
    )


def run(options: argparse.Namespace) -> int:
    results = read_run(options.results)
    failures = wrong_cases(results, options.case, ("fail",))
    if not (excusable := [case for case in failures if faults_of(case, results.strict)]):
        raise BadInput(f"{failures[0].id} has no finding to excuse: {failures[0].reason}")
    for entry in entries_for(results, excusable):
        keys = msgspec.to_builtins(entry) | {"reason": printable(entry.reason)}
        text = tomli_w.dumps({"known": [keys]})
        print(f"\n{text}", end="")
    if others := len(failures) - len(excusable):
        print(
            f"cgcheck: no entry helps {counted(others, 'case')} without a finding", file=sys.stderr
        )
    return Status.PASSED
