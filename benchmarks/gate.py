"""`make bench`: times the gate, and a fresh process for each engine in turn as the baseline."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks import conditions, stopwatch, versus
from benchmarks.memory import peak_until_the_end
from benchmarks.stopwatch import IMPORT, SURVEY, Lap
from cgcheck.planning.matrix import read_matrix
from cgcheck.process.kept_import import KEEP
from cgcheck.report.summary import headline
from cgcheck.results.run import Run, read_run

FOLDER = Path("results/bench")
_SLOWEST_SHOWN = 3


class Timed(NamedTuple):
    run: Run
    start: float
    seconds: float
    laps: list[Lap]
    host_bytes: int
    gpu_bytes: int

    def spent(self, *activities: str) -> float:
        return sum(lap.seconds for lap in self.laps if lap.activity in activities)

    @property
    def cases_by_engine(self) -> Counter[str]:
        """Of those that ran."""
        return Counter(case.engine for case in self.run.cases if case.error is not None)


def timed_run(name: str, options: list[str]) -> Timed:
    results = FOLDER / name
    results.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "cgcheck", "run", "-q", "-p", stopwatch.__name__, *options]
    shutil.rmtree(laps := results / "laps", ignore_errors=True)
    laps.mkdir()
    with (results / "output.log").open("w") as log:
        env = os.environ | {stopwatch.FOLDER: str(laps.resolve()), KEEP: "0"}
        start = time.time()
        process = subprocess.Popen(
            [*command, f"--results={results}"], env=env, stdout=log, stderr=log
        )
        used, seconds = peak_until_the_end(process), time.time() - start
        if process.returncode not in (0, 1):
            sys.exit(f"the run ended with status {process.returncode}; see {log.name}")
        return Timed(read_run(results), start, seconds, [*stopwatch.read_laps(laps)], *used)


def describe(gate: Timed) -> str:
    survey = next(lap for lap in gate.laps if lap.activity == SURVEY)
    planned = survey.start + survey.seconds
    engines = [lap for lap in gate.laps if lap.start > survey.start]
    first = min(lap.start for lap in engines)
    wall = {
        "import": survey.start - gate.start,
        "survey": planned - survey.start,
        "workers' start and collection": first - planned,
        "engines": gate.start + gate.seconds - first,
    }
    inside: defaultdict[str, float] = defaultdict(float)
    by_engine: defaultdict[str, float] = defaultdict(float)
    for lap in engines:
        # An engine waits for no import, only for its fork.
        inside[stopwatch.START if lap.activity == IMPORT else lap.activity] += lap.seconds
        if lap.activity == stopwatch.PROOFS:  # The engine under test has booked it as waiting.
            inside[stopwatch.WORKER] -= lap.seconds
        else:
            by_engine[lap.engine] += lap.seconds
    lines = [f"{headline(gate.run)} ({gate.run.environment.text})", f"Gate: {gate.seconds:.0f} s"]
    lines += _lines(wall.items())
    lines += [f"Summed over its {len(gate.cases_by_engine)} engines:", *_lines(_longest(inside))]
    lines += ["The slowest engines:", *_lines(_longest(by_engine)[:_SLOWEST_SHOWN])]
    memory = f"{gate.host_bytes / 1e9:.1f} GB of host memory, {gate.gpu_bytes / 1e9:.1f} GB of GPU"
    return "\n".join([*lines, f"Peak: {memory}"])


def _longest(seconds: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(seconds.items(), key=lambda it: -it[1])


def _lines(times: Iterable[tuple[str, float]]) -> list[str]:
    return [f"  {seconds:6.0f} s  {name}" for name, seconds in times]


def baseline_seconds(gate: Timed, size: int, options: list[str]) -> float:
    """Cases scale with their number, and the rest with that of engines. The survey is left out."""
    counts = gate.cases_by_engine
    engines = sorted(counts)
    size = min(size, len(engines))
    sample = [engines[(2 * n + 1) * len(engines) // (2 * size)] for n in range(size)]
    fixed = in_cases = 0.0
    for engine in sample:
        alone = timed_run("alone", [*_without_engines(options), "-n0", f"--engine={engine}"])
        cases = alone.spent(stopwatch.STEPS, stopwatch.CHECKS, stopwatch.EAGER, stopwatch.REFERENCE)
        seconds = alone.seconds - alone.spent(SURVEY)
        print(f"  {seconds:6.0f} s  {engine}, alone", flush=True)
        fixed, in_cases = fixed + seconds - cases, in_cases + cases
    sampled_cases = sum(counts[engine] for engine in sample)
    return fixed * len(engines) / size + in_cases * counts.total() / sampled_cases


def _without_engines(options: list[str]) -> list[str]:
    """`--engine` adds up, and each run of the baseline is to have one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--engine", action="append")
    return parser.parse_known_args(options)[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `cgcheck run`.", allow_abbrev=False
    )
    parser.add_argument("--sample", type=int, default=4, help="engines of the baseline; 0 for none")
    parser.add_argument("--cold", action="store_true", help="start with empty kernel caches")
    parser.add_argument("--free-gpu", type=float, metavar="GB", help="leave only this much free")
    parser.add_argument("--times", type=int, metavar="N", help="then run N times the scenarios")
    parser.add_argument("--cases", type=Path, metavar="DIR", help="only those of these results")
    versus.add_arguments(parser)
    own, options = parser.parse_known_args()
    if own.versus:
        versus.compare(own, options)
        return
    with contextlib.ExitStack() as stack:
        if own.cold:
            stack.enter_context(conditions.cold_caches())
        if own.cases:
            only = {conditions.CASES_OF: str(own.cases.resolve())}
            stack.enter_context(mock.patch.dict("os.environ", only))
            options = [*options, "-p", conditions.__name__]
        if own.free_gpu:
            stack.enter_context(conditions.little_gpu_memory(own.free_gpu))
        gate = timed_run("gate", options)
    print(describe(gate), flush=True)
    if own.times:
        file = FOLDER / "multiplied.toml"
        matrix = read_matrix(gate.run.environment.emulated, gate.run.selection.profile)
        file.write_text(conditions.multiplied(matrix, own.times))
        more = timed_run("multiplied", [*options, f"--scenarios={file}"])
        ratio = more.seconds / gate.seconds
        print(f"With {own.times} times the scenarios, {ratio:.1f} times as long:")
        print(describe(more), flush=True)
    if own.sample > 0 and not (own.cold or own.free_gpu or own.times or own.cases):
        print("Baseline:")
        seconds = baseline_seconds(gate, own.sample, options)
        print(f"  {seconds:6.0f} s  for all engines, {seconds / gate.seconds:.1f} times the gate")


if __name__ == "__main__":
    main()
