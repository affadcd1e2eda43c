"""`make bench-versus`: times this checkout and another one in turn, on the same machine."""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.conditions import cold_caches
from cgcheck.results.run import read_run

HERE = Path(__file__).parents[1]
_ONE_CASE = ["--backend=TRITON_ATTN", "--engine=llama/FULL", "--mode=full", "--batch=3q1s9"]
_NO_ENTRY_POINTS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "VLLM_PLUGINS": ""}
"""Those of an installed cgcheck may name modules that the other checkout lacks."""


class Timing(NamedTuple):
    seconds: float
    cases: int


def timed(checkout: Path, options: list[str]) -> Timing:
    """Every checkout has `make check`, whatever its layout. A run that fails has no time."""
    with tempfile.TemporaryDirectory() as results:
        arguments = shlex.join(["-q", "-p", "xdist", f"--results={results}", *options])
        command = ["make", "-C", str(checkout), "check", f"PYTHON={sys.executable}"]
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        others = (path for path in paths if path and Path(path) != HERE / "harness")
        env = _NO_ENTRY_POINTS | os.environ | {"PYTHONPATH": os.pathsep.join(others)}
        start = time.monotonic()
        run = subprocess.run(
            [*command, f"ARGS={arguments}"], env=env, capture_output=True, text=True, check=False
        )
        seconds = time.monotonic() - start
        if run.returncode:
            sys.exit(f"{(run.stdout + run.stderr)[-3000:]}\nThe run in {checkout} has failed.")
        cases = read_run(Path(results)).cases
    return Timing(seconds, sum(case.verdict != "unsupported" for case in cases))


def timings(checkout: Path, options: list[str], cold: bool) -> Iterator[tuple[str, Timing]]:
    for name, own in (("one case", _ONE_CASE), ("the gate", options)):
        with cold_caches() if cold else contextlib.nullcontext():
            if cold:
                yield f"{name}, empty caches", timed(checkout, own)
            yield f"{name}, warm", timed(checkout, own)


def row(name: str, other: Timing, own: Timing) -> str:
    times = own.seconds / other.seconds
    rate = own.cases / other.cases / times
    cells = (f"{each.seconds:6.1f} s {each.cases:6,}" for each in (other, own))
    return f"{name:23}  {'  '.join(cells)}  {times:5.2f}  {rate:14.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options narrow the gate.", allow_abbrev=False
    )
    parser.add_argument("other", type=Path, help="a checkout, as from `git worktree add`")
    parser.add_argument("--warm", action="store_true", help="only with the caches as they are")
    own, options = parser.parse_known_args()
    if not (own.other / "Makefile").is_file():
        parser.error(f"{own.other} is no checkout of cgcheck")
    # This one goes first, so what a first run leaves in the machine's memory helps the other.
    ours, theirs = (dict(timings(each, options, not own.warm)) for each in (HERE, own.other))
    print(f"{'':23}  {'other':>8}  cases  {'this':>8}  cases   time  cases a second")
    for name, timing in ours.items():
        print(row(name, theirs[name], timing))


if __name__ == "__main__":
    main()
