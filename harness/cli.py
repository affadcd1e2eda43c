"""The `cgcheck` command. Each subcommand imports what it needs, so `--help` answers at once."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import __version__
from harness.arguments import add_shared_options, attach_paths
from harness.errors import BadInput, BrokenRun

_BAD_INPUT, _BROKEN, _INTERRUPTED = 2, 3, 130
_LATEST, _BASELINES = Path("results/latest"), Path("results/baselines")
_EXPLORED = Path("results/explore")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["run"]:
        return _run(arguments[1:])
    options = _parser().parse_args(arguments)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        status: int = options.command(options)
        return status
    except (BadInput, BrokenRun) as error:
        from harness.report.text import printable

        print("cgcheck:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return _BAD_INPUT if isinstance(error, BadInput) else _BROKEN
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cgcheck",
        description="Checks that vLLM's attention backends compute the same under CUDA graphs "
        "as they do eagerly.",
    )
    parser.add_argument("--version", action="version", version=f"cgcheck {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the matrix; `cgcheck run --help` lists the options")

    _add_explore(commands)

    report = commands.add_parser(
        "report",
        help="compare two runs, or a run with its baseline",
        epilog="Exit status: 0 passed, 1 regression, 2 bad input, 3 broken or incomplete run.",
    )
    report.set_defaults(command=_report)
    report.add_argument("old", nargs="?", type=Path, metavar="OLD", help="default: NEW's baseline")
    report.add_argument("new", nargs="?", type=Path, metavar="NEW", help=f"default: {_LATEST}")
    report.add_argument("--markdown", type=Path, metavar="FILE", help="also write Markdown")
    report.add_argument("--html", type=Path, metavar="FILE", help="also write an HTML page")

    baseline = commands.add_parser("baseline", help="accept a run as its device's baseline")
    baseline.set_defaults(command=_baseline)
    baseline.add_argument("run", nargs="?", type=Path, default=_LATEST, help="default: %(default)s")
    for command in (report, baseline):
        command.add_argument(
            "--baselines", type=Path, default=_BASELINES, metavar="DIR", help="default: %(default)s"
        )

    merge = commands.add_parser("merge", help="join the shards of a run")
    merge.set_defaults(command=_merge)
    merge.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    merge.add_argument("parts", nargs="+", type=Path, metavar="PART", help="a shard's results")

    backends = commands.add_parser("backends", help="list vLLM's backends, and which can run here")
    backends.set_defaults(command=_backends)
    backends.add_argument("--emulate", action="store_true", help="as if there were no GPU")
    return parser


def _add_explore(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    explore = commands.add_parser(
        "explore",
        help="search for failures with generated scenarios, and shrink them",
        epilog="Exit status: 0 nothing found, 1 a finding, 2 bad input, 3 broken run, 130 stopped.",
    )
    explore.set_defaults(command=_explore, batch=[], shard_id=None, num_shards=None)
    add = explore.add_argument
    add("--minutes", type=float, metavar="N", help="how long to search (default: 5)")
    add("--rounds", type=int, metavar="N", help="search on this many engines, and then stop")
    add("--seed", type=int, metavar="S", help="default: a new one, which is printed")
    add(
        "--from",
        dest="scenarios",
        action="append",
        default=[],
        metavar="FILE",
        help="shrink this file's failing scenarios, and generate none",
    )
    add("-n", "--workers", type=int, metavar="N", help="engines at once (default: all that fit)")
    add("--results", type=Path, default=_EXPLORED, metavar="DIR", help="default: %(default)s")
    add("--strict", action="store_true", help="take hazards for findings")
    add_shared_options(add)


def _explore(options: argparse.Namespace) -> int:
    from harness.explore.command import explore

    return explore(options)


def _run(arguments: list[str]) -> int:
    import pytest

    from harness.matrix_file import CASES

    workers = [] if any(a.startswith(("--tx", "no:xdist")) for a in arguments) else ["-n", "auto"]
    # The settings and conftest.py of the user's folder are not meant for this run.
    # Each path is attached to its option, because xdist sends no bare path through a gateway.
    isolated = [
        *("-p", "harness.plugin", "--cgcheck-run", f"--config-file={os.devnull}"),
        *(f"--rootdir={CASES}", f"--confcutdir={CASES}", "--noconftest"),
        *("--import-mode=importlib", "--assert=plain"),
        *("-o", f"cache_dir={Path('.pytest_cache').resolve()}"),
    ]
    return pytest.main([*isolated, *workers, *attach_paths(arguments)])


def _report(options: argparse.Namespace) -> int:
    from harness.documents import write_atomically
    from harness.report.content import make_report
    from harness.report.html import render_html
    from harness.report.markdown import render_markdown
    from harness.report.terminal import render_terminal
    from harness.results.baselines import find_baseline
    from harness.results.run import read_run, result_file

    path = options.new or options.old or _LATEST
    if path is _LATEST and not path.exists():
        raise BadInput(f"there is no {path} yet; run `make check` or `cgcheck run` first")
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


def _baseline(options: argparse.Namespace) -> int:
    from harness.report.summary import headline
    from harness.results.baselines import accept
    from harness.results.run import read_run

    run = read_run(options.run)
    print(f"{accept(run, options.baselines)}: {headline(run)}")
    return 0


def _merge(options: argparse.Namespace) -> int:
    from harness.report.terminal import render_summary
    from harness.results.merge import merge_folders

    run = merge_folders(options.parts, options.output)
    print(render_summary(run, colour=False), end="")
    return _BROKEN if run.incomplete else 0


def _backends(options: argparse.Namespace) -> int:
    from harness.engine.client import take_survey
    from harness.engine.launcher import Launcher
    from harness.engine.messages import SurveyTask
    from harness.machine import places, visible_gpus
    from harness.matrix_file import read_matrix
    from harness.report.terminal import render_backends

    gpus = () if options.emulate else visible_gpus()
    rows = read_matrix(not gpus, "nightly").rows
    task = SurveyTask(tuple(row.setup for row in rows), (), ask_all=True)
    launcher = Launcher(emulated=not gpus, notices=sys.stderr.fileno())
    try:
        survey = take_survey(launcher.folder, task, next(iter(places(gpus)), None))
    finally:
        launcher.close()
    if not survey.backends:
        raise BrokenRun(f"vLLM cannot configure any setup: {next(iter(survey.refusals.values()))}")
    print(render_backends(survey), end="")
    return 0
