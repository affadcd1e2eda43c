"""The `cgcheck` command. Each subcommand has a module, whose docstring is its help."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from cgcheck import __version__
from cgcheck.core.errors import BadInput, BrokenRun, Status
from cgcheck.core.secrets import masked, message_of
from cgcheck.core.text import printable

_COMMANDS = (
    *("diagnose", "watch", "explore", "report", "repro", "known", "baseline", "merge"),
    *("backends", "doctor", "warm"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """No exception gets out, since Python would exit with 1, which says that a case has failed."""
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except MemoryError:
        cause = "cgcheck: out of memory"
    except Exception:
        cause = masked(traceback.format_exc()).rstrip()
    print(cause, file=sys.stderr)  # By now the exception has let go of its frames' memory.
    return int(Status.BROKEN)


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["run"]:  # Its options are pytest's.
        return int(_module("run").run(arguments[1:]))
    status = _command(arguments)
    if arguments[:1] == ["diagnose"]:
        return int(_module("diagnose").AS_RUN.get(status, status))
    return status


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command}")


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
        print(f"cgcheck: {printable(message_of(error))}", file=sys.stderr)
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(masked(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="cgcheck",
        description="Checks that vLLM's attention backends compute the same under CUDA graphs "
        "as they do eagerly.",
    )
    parser.add_argument("--version", action="version", version=f"cgcheck {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help=_module("run").__doc__)
    for name, module in zip(_COMMANDS, map(_module, _COMMANDS), strict=True):
        command = commands.add_parser(name, help=module.__doc__)
        command.set_defaults(command=module.run)
        module.add_arguments(command)
    return parser
