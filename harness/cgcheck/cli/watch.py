"""Run a real server or script, and check its replays as they happen."""

import argparse
from pathlib import Path

from cgcheck.core.errors import BadInput
from cgcheck.core.outputs import user_path

_WATCHED = Path("results/watch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND ..."
    parser.epilog = (
        "Exit status: 1 after a finding, and else that of the command. In place of 0 it is 3 if "
        "nothing was watched, or if watch turned itself off."
    )
    add = parser.add_argument
    add("--results", type=user_path, default=_WATCHED, metavar="DIR", help="default: %(default)s")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="any that starts vLLM")


def run(options: argparse.Namespace) -> int:
    from cgcheck.watch.command import watch

    if not (command := options.words[options.words[:1] == ["--"] :]):
        raise BadInput("name the command to watch, as in `cgcheck watch -- vllm serve MODEL`")
    return watch(command, options.results.expanduser())
