"""`make bench ARGS="--versus DIR"`: times this checkout and another one, on the same machine."""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.conditions import cold_caches, vllm_checkout
from benchmarks.memory import peak_until_the_end
from cgcheck.core.files import read_text
from cgcheck.process.kept_import import KEEP
from cgcheck.results.run import read_run

HERE = Path(__file__).parents[1]
_PARTS = ("cold", "gate", "edit")
_ONE_CASE = ["--backend=TRITON_ATTN", "--engine=llama/FULL", "--mode=full", "--batch=3q1s9"]
_ITS_BACKEND, _ONE_BACKEND = "triton_attn.py", "mla/flashattn_mla.py"
_NO_ENTRY_POINTS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "VLLM_PLUGINS": ""}
"""Those of an installed cgcheck may name modules that the other checkout lacks."""


class Figure(NamedTuple):
    value: float
    unit: str = "s"
    cases: int = 0


class Timing(NamedTuple):
    status: int
    seconds: float
    gpu_bytes: int
    output: str


class Checkout(NamedTuple):
    path: Path
    paths: tuple[str, ...] = ()
    """More folders to import from."""
    keeps_its_import: bool = False

    def timed(self, arguments: Sequence[str], folder: Path) -> Timing:
        """In the first releases, `harness` was the package itself."""
        old = (self.path / "harness/__main__.py").exists()
        package, root = ("harness", self.path) if old else ("cgcheck", self.path / "harness")
        given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        others = (path for path in given if path and Path(path) != HERE / "harness")
        paths = os.pathsep.join([str(root.resolve()), *self.paths, *others])
        own = {"PYTHONPATH": paths, KEEP: str(int(self.keeps_its_import))}
        command, start = [sys.executable, "-P", "-m", package, *arguments], time.monotonic()
        with tempfile.TemporaryFile("w+") as log:
            env = _NO_ENTRY_POINTS | os.environ | own
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
            peak, seconds = peak_until_the_end(process), time.monotonic() - start
            log.seek(0)
            return Timing(process.returncode, seconds, peak.gpu_bytes, log.read())

    def run(self, options: Sequence[str]) -> Figure:
        """A run that fails has no time."""
        with tempfile.TemporaryDirectory() as scratch:
            arguments = ["run", "-q", "-p", "xdist", f"--results={scratch}/out", *options]
            timing = self.timed(arguments, Path(scratch))
            if timing.status:
                sys.exit(f"{timing.output[-3000:]}\nThe run in {self.path} has failed.")
            cases = read_run(Path(scratch, "out")).cases
        return Figure(timing.seconds, cases=sum(case.verdict != "unsupported" for case in cases))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("beside another checkout").add_argument
    add("--versus", type=Path, metavar="DIR", help="a checkout, as from `git worktree add`")
    add("--parts", nargs="*", choices=_PARTS, default=_PARTS, help="default: all")
    add("--lines", type=Path, metavar="FILE", help="serve lines, run in that file's folder")


def compare(own: argparse.Namespace, options: list[str]) -> None:
    if not (own.versus / "harness").is_dir():
        sys.exit(f"{own.versus} is no checkout of cgcheck")
    lines = read_text(own.lines).splitlines() if own.lines else []
    lines = [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
    # This one goes first, so what a first run leaves in the machine's memory helps the other.
    both = Checkout(HERE), Checkout(own.versus)
    ours, theirs = (dict(_runs(each, own.parts, options)) for each in both)
    if lines:
        twins = [[_twin(each, line, own.lines.parent) for each in both] for line in lines]
        for figures, timings in zip((ours, theirs), with_a_verdict(twins), strict=False):
            figures.update(twin_figures(timings))
    print(f"{'':36}  {'other':>10}  cases  {'this':>10}  cases  ratio  cases a second")
    for name, figure in ours.items():
        print(row(name, theirs[name], figure))


def _runs(
    checkout: Checkout, parts: Sequence[str], options: list[str]
) -> Iterator[tuple[str, Figure]]:
    if "cold" in parts:
        for name, own in (("the first case", _ONE_CASE), ("the gate", options)):
            with cold_caches():
                yield f"{name}, empty caches", checkout.run(own)
    if "gate" in parts:
        yield "the gate, warm", checkout.run(options)
    if "edit" in parts:
        with vllm_checkout() as folder:
            editing = checkout._replace(paths=(str(folder),), keeps_its_import=True)
            editing.run(_ONE_CASE)
            backends = folder / "vllm/v1/attention/backends"
            yield "one case after an edit", _after_an_edit(editing, backends / _ITS_BACKEND)
            changed = editing, backends / _ONE_BACKEND, [*options, "--changed=HEAD"]
            yield "--changed, for one backend", _after_an_edit(*changed)


def _after_an_edit(checkout: Checkout, file: Path, options: Sequence[str] = _ONE_CASE) -> Figure:
    file.write_bytes((text := file.read_bytes()) + b"\nEDITED = True\n")
    figure = checkout.run(options)
    file.write_bytes(text)
    return figure


def _twin(checkout: Checkout, line: str, folder: Path) -> Timing:
    with tempfile.TemporaryDirectory() as results:
        return checkout.timed(
            ["diagnose", f"--results={results}", "--", *shlex.split(line)], folder
        )


def with_a_verdict(twins: list[list[Timing]]) -> Iterator[tuple[Timing, ...]]:
    """For each checkout, its timings of the lines that got a verdict from both."""
    return zip(
        *(pair for pair in twins if all(each.status in (0, 1) for each in pair)), strict=True
    )


def twin_figures(timings: Sequence[Timing]) -> Mapping[str, Figure]:
    seconds = [each.seconds for each in timings]
    return {
        f"diagnose, median of {len(timings)}": Figure(statistics.median(seconds)),
        "diagnose, slowest": Figure(max(seconds)),
        "diagnose, most GPU memory": Figure(max(t.gpu_bytes for t in timings) / (1 << 30), "GiB"),
    }


def row(name: str, other: Figure, own: Figure) -> str:
    cells = [
        f"{f.value:6.1f} {f.unit:3} {f'{f.cases:,}' if f.cases else '':>6}" for f in (other, own)
    ]
    if other.value and (ratio := own.value / other.value):
        cells.append(f"{ratio:5.2f}")
        cells += [f"{own.cases / other.cases / ratio:14.2f}"] if other.cases else []
    return f"{name:36}  {'  '.join(cells)}"
