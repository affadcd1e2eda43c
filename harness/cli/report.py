"""Compare two runs, or a run with its baseline."""

import argparse
import os
import sys
from pathlib import Path

from harness.cli.baseline import BASELINES, add_baselines_option
from harness.core.errors import BadInput
from harness.core.files import write_atomically
from harness.planning.arguments import LATEST
from harness.report.content import make_report
from harness.report.html import render_html
from harness.report.markdown import render_markdown
from harness.report.terminal import render_terminal
from harness.results.baselines import check_baselines, find_baseline
from harness.results.lock import FILE_NAME
from harness.results.run import read_run, result_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 passed, 1 regression, 2 bad input, 3 broken or incomplete run."
    add = parser.add_argument
    add("old", nargs="?", type=Path, metavar="OLD", help="default: NEW's baseline")
    add("new", nargs="?", type=Path, metavar="NEW", help=f"default: {LATEST}")
    add("--markdown", type=Path, metavar="FILE", help="also write Markdown")
    add("--html", type=Path, metavar="FILE", help="also write an HTML page")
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
    inputs = {result_file(given).resolve() for given in (path, baseline) if given}
    for file, render in ((options.markdown, render_markdown), (options.html, render_html)):
        if file and file.resolve() in inputs:
            raise BadInput(f"the report would overwrite the results in {file}")
        if file:
            write_atomically(file, render(report).encode())
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(render_terminal(report, colour), end="")
    return report.status
