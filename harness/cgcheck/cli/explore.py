"""Search for failures with generated scenarios, and shrink them."""

import argparse
from pathlib import Path

from cgcheck.core.outputs import user_path
from cgcheck.planning.arguments import add_shared_options

_EXPLORED = Path("results/explore")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 nothing found, 1 a finding, 2 bad input, 3 broken run, 130 stopped."
    )
    parser.set_defaults(batch=[], shard_id=None, num_shards=None)
    parser.set_defaults(changed=None, debug_engine=False, dump=None)
    add = parser.add_argument
    add("--minutes", type=float, metavar="N", help="how long to search (default: 5)")
    add("--rounds", type=int, metavar="N", help="search on this many engines, and then stop")
    add("--seed", type=int, metavar="S", help="default: a new one, which is printed")
    text = "the rounds that add features to a setup (default: half; none with --engine or --model)"
    add("--combine", choices=("none", "half", "all"), help=text)
    text = "shrink this file's failing scenarios, and generate none"
    add("--from", dest="scenarios", action="append", default=[], metavar="FILE", help=text)
    add("-n", "--workers", type=int, metavar="N", help="engines at once (default: all that fit)")
    add("--results", type=user_path, default=_EXPLORED, metavar="DIR", help="default: %(default)s")
    add("--strict", action="store_true", help="take hazards for findings")
    add_shared_options(add)


def run(options: argparse.Namespace) -> int:
    from cgcheck.explore.exploration import explore

    return explore(options)
