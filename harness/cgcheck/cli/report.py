"""Compare two runs, or a run with its baseline."""

import argparse
import os
import sys
from pathlib import Path

from cgcheck.cli.baseline import BASELINES, add_baselines_option
from cgcheck.core.errors import BadInput
from cgcheck.core.outputs import is_standard_output, user_path, write_output
from cgcheck.planning.arguments import LATEST
from cgcheck.report.content import make_report
from cgcheck.report.html import render_html
from cgcheck.report.markdown import render_markdown
from cgcheck.report.terminal import render_terminal, takes_colour
from cgcheck.results.baselines import check_baselines, find_baseline
from cgcheck.results.run import read_run, result_file
from cgcheck.results.stale import FILE_NAME


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 passed, 1 regression, 2 bad input, 3 broken or incomplete run."
    add = parser.add_argument
    add("old", nargs="?", type=user_path, metavar="OLD", help="default: NEW's baseline")
    add("new", nargs="?", type=user_path, metavar="NEW", help=f"default: {LATEST}")
    add("--markdown", type=user_path, metavar="FILE", help="also write Markdown")
    add("--html", type=user_path, metavar="FILE", help="also write an HTML page")
    add("--addresses", action="store_true", help="list the data_ptr of each metadata field")
    add_baselines_option(parser)


def run(options: argparse.Namespace) -> int:
    path = options.new or options.old or LATEST
    if options.baselines is not BASELINES:
        check_baselines(options.baselines)
    if path is LATEST and not (path / FILE_NAME).exists():
        raise BadInput(
            f"there is no {path / FILE_NAME} yet; run `make check` or `cgcheck run` first"
        )
    new = read_run(path)
    baseline = options.old if options.new else find_baseline(new, options.baselines)
    report = make_report(read_run(baseline) if baseline else None, new)
    forms = (options.markdown, render_markdown), (options.html, render_html)
    files = [file for file, _ in forms if file]
    _check_outputs(files, [result_file(given) for given in (path, baseline) if given])
    # Standard output holds one form, so that it can be piped on.
    terminal = sys.stderr if any(map(is_standard_output, files)) else sys.stdout
    for file, render in forms:
        if file:
            write_output(file, render(report))
    terminal.write(render_terminal(report, takes_colour(terminal), options.addresses))
    return report.status


def _check_outputs(files: list[Path], inputs: list[Path]) -> None:
    """Before any is written."""
    places = list(map(os.path.realpath, files))
    for file, place in zip(files, places, strict=True):
        if os.path.isdir(place):
            raise BadInput(f"{file} is a folder; name a file for the report")
        if place in map(os.path.realpath, inputs):
            raise BadInput(f"the report would overwrite the results in {file}")
    if len(set(places)) < len(places) and places[0] != os.devnull:
        raise BadInput(f"--markdown and --html both name {files[0]}")
