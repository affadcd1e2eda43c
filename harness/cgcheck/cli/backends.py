"""List vLLM's backends, and which can run here."""

import argparse
import sys

from cgcheck.core.errors import BrokenRun, Status
from cgcheck.core.survey import SurveyTask
from cgcheck.planning.gpus import visible_gpus
from cgcheck.planning.host import launch_vllm
from cgcheck.planning.machine import gpu_slots
from cgcheck.planning.matrix import read_matrix
from cgcheck.process.group import ask
from cgcheck.report.terminal import render_backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="as if there were no GPU")


def run(options: argparse.Namespace) -> int:
    gpus = () if options.emulate else visible_gpus()
    entries = read_matrix(not gpus, "nightly").entries
    task = SurveyTask(tuple(entry.setup for entry in entries), (), ask_all=True)
    with launch_vllm(not gpus, sys.stderr.fileno()) as launcher:
        survey = ask(launcher, task, next(iter(gpu_slots(gpus)), None))
    if not survey.backends:
        raise BrokenRun(f"vLLM cannot configure any setup: {next(iter(survey.refusals.values()))}")
    print(render_backends(survey), end="")
    return Status.PASSED
