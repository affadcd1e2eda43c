"""Run a real server or script, and check its replays as they happen."""

import argparse
import os
from pathlib import Path

from cgcheck.core.errors import BadInput
from cgcheck.core.outputs import user_path
from cgcheck.core.watching import DEFAULT_OUTPUTS, OUTPUTS

_WATCHED = Path("results/watch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND ..."
    parser.epilog = (
        "Exit status: 1 after a finding, and else that of the command. In place of 0 it is 3 if "
        "nothing was watched, or if watch turned itself off."
    )
    add = parser.add_argument
    add("--results", type=user_path, default=_WATCHED, metavar="DIR", help="default: %(default)s")
    text = "also rerun one graph step in N without its graph, and compare (default N: %(const)s)"
    add("--outputs", nargs="?", const=str(DEFAULT_OUTPUTS), metavar="N", help=text)
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="any that starts vLLM")


def run(options: argparse.Namespace) -> int:
    from cgcheck.session.live.environment import read_outputs
    from cgcheck.watch.command import watch

    if not (command := options.words[options.words[:1] == ["--"] :]):
        raise BadInput("name the command to watch, as in `cgcheck watch -- vllm serve MODEL`")
    asked = (options.outputs, "--outputs") if options.outputs else (os.environ.get(OUTPUTS, ""),)
    return watch(command, options.results.expanduser(), read_outputs(*asked))
