"""Accept a run as its device's baseline."""

import argparse
from pathlib import Path

from cgcheck.core.errors import Status
from cgcheck.core.outputs import user_path
from cgcheck.core.text import counted
from cgcheck.planning.arguments import LATEST
from cgcheck.report.summary import headline
from cgcheck.results.baselines import accept
from cgcheck.results.run import read_run

BASELINES = Path("results/baselines")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", nargs="?", type=user_path, default=LATEST, help="default: %(default)s"
    )
    add_baselines_option(parser)


def add_baselines_option(parser: argparse.ArgumentParser) -> None:
    text = "default: %(default)s"
    parser.add_argument("--baselines", type=user_path, default=BASELINES, metavar="DIR", help=text)


def run(options: argparse.Namespace) -> int:
    accepted = read_run(options.run)
    print(f"{accept(accepted, options.baselines)}: {headline(accepted)}")
    if failures := accepted.count()["fail"]:
        print(f"Warning: reports will take its {counted(failures, 'failure')} for no regression.")
    return Status.PASSED
