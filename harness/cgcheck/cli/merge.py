"""Join the shards of a run."""

import argparse

from cgcheck.core.errors import Status
from cgcheck.core.outputs import user_path
from cgcheck.report.terminal import render_summary
from cgcheck.results.merge import merge_folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=user_path, required=True, metavar="DIR")
    parser.add_argument(
        "parts", nargs="+", type=user_path, metavar="PART", help="a shard's results"
    )


def run(options: argparse.Namespace) -> int:
    merged = merge_folders(options.parts, options.output)
    print(render_summary(merged, colour=False), end="")
    return Status.BROKEN if merged.incomplete else Status.PASSED
