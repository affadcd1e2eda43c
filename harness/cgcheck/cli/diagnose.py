"""Check a `vllm serve` line or its shrunk twin, and name the cheapest flags that pass."""

import argparse
from pathlib import Path

from cgcheck.core.errors import Status
from cgcheck.core.outputs import user_path
from cgcheck.planning.arguments import add_machine_options, add_repeated

AS_RUN: dict[int, int] = {Status.BAD_INPUT: 4, Status.INTERRUPTED: 2}
"""Its exit statuses are those of `cgcheck run`, which are pytest's."""
_DIAGNOSED = Path("results/diagnose")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- vllm serve MODEL [flags]"
    parser.epilog = "Exit status: 0 no fault, 1 affected, 2 stopped, 3 no verdict, 4 bad input."
    add = parser.add_argument
    text = "start the deployment itself, with its weights and its GPUs, in place of a twin"
    add("--real", action="store_true", help=text)
    text = "how long to explore after the fixed scenarios or sizes (default: %(default)s)"
    add("--minutes", type=float, default=0.25, metavar="N", help=text)
    add("--steps", type=int, default=0, metavar="N", help="with --real, check at least so many")
    add("--seed", type=int, metavar="S", help="that of the exploration (default: a new one)")
    add_repeated(add, "--scenarios", "FILE", "run this file's scenarios in place of the gate's")
    add_repeated(add, "--batch", "SPEC", "run these steps in place of the gate's scenarios")
    add("-n", "--workers", type=int, metavar="N", help="engines at once (default: one of each)")
    add("--results", type=user_path, default=_DIAGNOSED, metavar="DIR", help="default: %(default)s")
    add_machine_options(add)
    text = "the deployment's own command, or its script, manifest or LLM(...) call, as text or file"
    add("words", nargs=argparse.REMAINDER, metavar="LINE", help=text)


def run(options: argparse.Namespace) -> int:
    from cgcheck.diagnose.command import diagnose

    return diagnose(options)
