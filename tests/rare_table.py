"""`make rare-faults`: has `cgcheck explore` look for each fault that needs a rare sequence."""

import argparse
import functools
import re
import signal
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from cgcheck.core.errors import BadInput, choose
from cgcheck.core.text import counted
from cgcheck.explore.minimize import size_of
from cgcheck.planning.gpus import visible_gpus
from cgcheck.planning.machine import engines_that_fit
from cgcheck.planning.matrix import CASES
from cgcheck.results.run import read_run
from cgcheck.scenarios.file import read_scenarios
from tests.fault_table import WORKERS_ON_A_GPU, planted
from tests.faults.planted_faults.catalogue import RARE

FOLDER = Path("results/faults")
CGCHECK = [sys.executable, "-m", "cgcheck"]
LESSONS = ("scenarios/lessons.toml", "scenarios/odd-limits.toml")
HEADINGS = "Fault", "Finding", "Found after", "Shrunk after", "To", "Without lessons", "Lessons"


def explore(name, options):
    """Stops at the first finding that is shrunk. Times count from the start of the command."""
    folder = FOLDER / name / f"explore-{time.strftime('%Y%m%d-%H%M%S')}"
    command = [*CGCHECK, "explore", "--backend=TRITON_ATTN", f"--results={folder}", *options]
    start, found = time.monotonic(), None
    with subprocess.Popen(
        command, env=planted(name), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr:
            seconds = f"{time.monotonic() - start:.0f} s"
            if "] seen: " in line:
                found = found or seconds
            elif shrunk := re.search(r"\] shrunk: (\S+) .* in (\S+\.toml)$", line):
                process.send_signal(signal.SIGTERM)
                steps, requests, *_ = size_of(read_scenarios(folder / shrunk[2])[-1])
                size = f"{counted(steps, 'step')}, {counted(requests, 'request')}"
                return [shrunk[1], found, seconds, size], steps <= 4 and requests <= 4
    return ["MISSED" if found is None else "NOT SHRUNK", found or "", "", ""], False


def failures(name, part, files, workers):
    folder = FOLDER / name / part
    (folder / "results.json").unlink(missing_ok=True)
    command = [*CGCHECK, "run", "--backend=TRITON_ATTN", f"--results={folder}", f"-n{workers}"]
    command += [f"--scenarios={CASES / file}" for file in files]
    done = subprocess.run(command, env=planted(name), capture_output=True, text=True)
    if done.returncode not in (0, 1):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "output.log").write_text(done.stdout + done.stderr)
        return f"BROKEN RUN, see {folder / 'output.log'}", None
    run = read_run(folder)
    return f"{run.count()['fail']} of {len(run.cases)} fail", run.count()["fail"]


def row(options, others, workers, name):
    search = ["--seed", options.seed, "--minutes", options.minutes, f"-n{workers}"]
    cells, fine = explore(name, search)
    if not options.no_gate:
        parts = ("others", others), ("lessons", LESSONS)
        texts, failed = zip(*(failures(name, *part, workers) for part in parts), strict=True)
        cells += texts
        fine &= failed[0] == 0 and bool(failed[1])
    return [f"`{name}`", *cells], fine


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("faults", nargs="*", metavar="NAME")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--minutes", default="10")
    parser.add_argument("--no-gate", action="store_true", help="only explore")
    options = parser.parse_args()
    try:
        names = [choose("fault", name, RARE) for name in options.faults] or list(RARE)
    except BadInput as error:
        sys.exit(str(error))
    gpus = visible_gpus()
    gate = tomllib.loads((CASES / ("gpu.toml" if gpus else "emulated.toml")).read_text())
    others = [file for file in gate["scenarios"] if file not in LESSONS]
    print("|", " | ".join(HEADINGS), "|\n|" + "---|" * len(HEADINGS))
    good = True
    engines = engines_that_fit(gpus)
    side_by_side = max(1, min(len(names), engines // WORKERS_ON_A_GPU))
    try_fault = functools.partial(row, options, others, engines // side_by_side)
    with ThreadPoolExecutor(side_by_side) as pool:
        for done in as_completed([pool.submit(try_fault, name) for name in names]):
            cells, fine = done.result()
            print("|", " | ".join(cells), "|", flush=True)
            good &= fine
    print(f"\nDevice: {gpus[0].name if gpus else 'emulated'}. The findings are in {FOLDER}.")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
