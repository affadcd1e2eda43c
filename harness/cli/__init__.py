"""The `cgcheck` command. Each subcommand has a module, whose docstring is its help."""

import argparse
import os
import sys
from collections.abc import Sequence

from harness import __version__
from harness.cli import (
    backends,
    baseline,
    diagnose,
    doctor,
    explore,
    known,
    merge,
    report,
    repro,
    run,
    warm,
    watch,
)
from harness.core.errors import BadInput, BrokenRun, Status
from harness.core.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["run"]:  # Its options are pytest's.
        return run.run(arguments[1:])
    status = _command(arguments)
    return diagnose.AS_RUN.get(status, status) if arguments[:1] == ["diagnose"] else status


def _command(arguments: list[str]) -> int:
    try:
        options = _parser().parse_args(arguments)
    except SystemExit as stop:
        return int(stop.code or 0)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        status = int(options.command(options))
        sys.stdout.flush()
        return status
    except OSError as error:
        print(f"cgcheck: {printable(str(error))}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return int(Status.BROKEN)
    except (BadInput, BrokenRun) as error:
        print("cgcheck:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return int(Status.BAD_INPUT if isinstance(error, BadInput) else Status.BROKEN)
    except KeyboardInterrupt:
        return int(Status.INTERRUPTED)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cgcheck",
        description="Checks that vLLM's attention backends compute the same under CUDA graphs "
        "as they do eagerly.",
    )
    parser.add_argument("--version", action="version", version=f"cgcheck {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help=run.__doc__)
    checking, reading = (diagnose, watch, explore), (report, repro, known, baseline, merge)
    for module in (*checking, *reading, backends, doctor, warm):
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__)
        command.set_defaults(command=module.run)
        module.add_arguments(command)
    return parser
