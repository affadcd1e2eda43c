"""Check in seconds whether this machine is ready for a run, and say what to repair."""

import argparse

from cgcheck.core.errors import Status
from cgcheck.core.text import counted, printable
from cgcheck.planning.readiness import signs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 ready, 3 a problem would break a run."
    parser.add_argument("--emulate", action="store_true", help="as if there were no GPU")


def run(options: argparse.Namespace) -> int:
    problems = 0
    for sign in signs(options.emulate):
        problems += sign.level == "problem"
        print(f"{sign.level:8} {sign.topic:13} {printable(sign.seen)}")
        if sign.remedy:
            print(f"{'':22} -> {sign.remedy}")
    print(f"\n{counted(problems, 'problem')} would break a run." if problems else "\nReady.")
    return Status.BROKEN if problems else Status.PASSED
