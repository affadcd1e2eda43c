"""Build the kernels that a run needs into one folder, as for a CI image."""

import argparse
import os
import shlex
import tempfile
from pathlib import Path

from cgcheck.cli import run as running
from cgcheck.core.caches import ROOT, cache_folder, compiler_caches
from cgcheck.core.errors import Status
from cgcheck.core.files import check_writable
from cgcheck.core.outputs import user_path
from cgcheck.core.text import printable

_OF_PYTEST = {0: Status.PASSED, 1: Status.PASSED, 2: Status.INTERRUPTED, 4: Status.BAD_INPUT}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 built, even if a case failed, 2 bad input, 3 broken run."
    parser.add_argument("folder", type=user_path, metavar="DIR", help=f"what {ROOT} will name")
    text = "those of `cgcheck run`, such as --profile nightly"
    parser.add_argument("options", nargs=argparse.REMAINDER, metavar="OPTION", help=text)


def run(options: argparse.Namespace) -> int:
    """Kernels are specialised on their batches, so only the cases build just what they use."""
    check_writable(folder := options.folder.absolute(), "DIR")
    os.environ[ROOT] = str(folder)
    with tempfile.TemporaryDirectory() as results:
        quiet = "-q", "--tb=no", "-p", "no:cacheprovider", f"--results={results}"
        status = _OF_PYTEST.get(running.run([*quiet, *options.options]), Status.BROKEN)
    if status == Status.PASSED:
        for cache in filter(Path.is_dir, [cache_folder(), *map(Path, compiler_caches().values())]):
            size = sum(file.lstat().st_size for file in cache.rglob("*") if not file.is_dir())
            print(f"{size / 1e6:9,.0f} MB  {printable(str(cache))}")
        print(printable(f"Runs find them with {ROOT}={shlex.quote(str(folder))}"))
    return status
