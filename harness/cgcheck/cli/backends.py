"""List vLLM's backends and which can run here, or which of its builders are checked."""

import argparse
import sys
from importlib import metadata
from pathlib import Path

from cgcheck.core.errors import BadInput, BrokenRun, Status
from cgcheck.core.survey import SurveyTask
from cgcheck.core.text import printable
from cgcheck.planning.arguments import LATEST
from cgcheck.planning.gpus import Gpu
from cgcheck.planning.host import launch_vllm, usable_gpus
from cgcheck.planning.inventory import installed_vllm, read_inventory
from cgcheck.planning.machine import first_gpu
from cgcheck.planning.matrix import read_matrix
from cgcheck.process.group import ask
from cgcheck.report.coverage import coverage_tables
from cgcheck.report.summary import EMULATION_NOTE
from cgcheck.report.terminal import render_backends, render_coverage, takes_colour
from cgcheck.results.run import Run, read_run
from cgcheck.results.stale import FILE_NAME


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="as if there were no GPU")
    text = f"list each builder and graph capture, as these runs checked it (default: {LATEST})"
    parser.add_argument("--coverage", nargs="*", type=Path, metavar="RESULTS", help=text)


def run(options: argparse.Namespace) -> int:
    if options.coverage is None:
        _list_backends(usable_gpus(options.emulate, require_gpu=False))
    elif paths := options.coverage or ([LATEST] if (LATEST / FILE_NAME).is_file() else []):
        _list_coverage(list(map(_run_with_builders, paths)))
    else:
        _print_coverage([], capability="")
        print(f"Nothing counts as checked, since {LATEST} has no run.")
    return Status.PASSED


def _list_backends(gpus: tuple[Gpu, ...]) -> None:
    entries = read_matrix(not gpus, "nightly").entries
    task = SurveyTask(tuple(entry.setup for entry in entries), (), ask_all=True)
    with launch_vllm(not gpus, sys.stderr.fileno()) as launcher:
        survey = ask(launcher, task, first_gpu(gpus))
    if not survey.backends:
        raise BrokenRun(f"vLLM cannot configure any setup: {next(iter(survey.refusals.values()))}")
    print(render_backends(survey), end="")


def _list_coverage(runs: list[Run]) -> None:
    environment = runs[0].environment
    if not all(environment.has_the_kernels_of(each.environment) for each in runs):
        raise BadInput("--coverage takes the runs of one kind of GPU")
    _print_coverage(runs, environment.capability)
    for text in dict.fromkeys(each.environment.text for each in runs):
        print(printable(f"Results: {text}."))
    if {each.environment.vllm for each in runs} != {installed := metadata.version("vllm")}:
        print(f"The builders and captures are those of the installed vLLM, {installed}.")
    if environment.emulated:
        print(EMULATION_NOTE)


def _print_coverage(runs: list[Run], capability: str) -> None:
    tables = coverage_tables(read_inventory(installed_vllm()), runs, capability)
    print(render_coverage(tables, takes_colour(sys.stdout)))


def _run_with_builders(path: Path) -> Run:
    found = read_run(path)
    if not any(engine.builders for engine in found.engines):
        raise BadInput(
            f"{path} names no metadata builder. Use `cgcheck run` of version 0.2 or later to make "
            "results that do"
        )
    return found
