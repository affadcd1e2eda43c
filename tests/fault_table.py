"""`make faults`: runs the gate's cases of a backend against each planted fault, as a table.

python -m tests.fault_table [--one-engine] [NAME ...] [-- OPTIONS OF cgcheck run]
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from cgcheck.checks.launches import EQUAL_BITS
from cgcheck.core.errors import BadInput, choose
from cgcheck.core.finding import KINDS
from cgcheck.core.spec import EngineSpec
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.gpus import visible_gpus
from cgcheck.planning.machine import engines_that_fit
from cgcheck.planning.matrix import read_matrix
from cgcheck.planning.planned_case import cases_of
from cgcheck.results.run import read_run
from tests.faults.planted_faults.catalogue import EXPECTED

FOLDER = Path("results/faults")
OUTPUTS = {"output-mismatch", "reference-mismatch"}
ADDRESSES = {"moved-pointer", "changed-layout"}
WORKERS_ON_A_GPU = 4
ONE_ENGINE = "--one-engine"
STOPPED = "STOPPED BEFORE"
GOOD = ("caught", "passes", "not run")


class Line(NamedTuple):
    fault: str
    backend: str
    outcome: str
    cases: str = ""
    findings: str = ""
    outputs_alone: str = ""
    addresses_alone: str = ""


def judge(name, run):
    """Known failures do not count: they would fail without the fault."""
    backend, expected, _, hazard, ranks, bug, _ = EXPECTED[name]
    failed = [case for case in run.cases if case.verdict == "fail"]
    faults = [f for case in failed for f in case.findings if not f.hazard or hazard]
    kinds = {finding.kind for finding in faults}
    plain = {finding.kind for finding in faults if finding.field != EQUAL_BITS}
    named = {rank for finding in faults if finding.kind == expected for rank in finding.ranks}
    beside = [case for case in failed if any(met.name == bug for met in case.bugs)]
    if bug and len(beside) < len(run.cases) and not (run.incomplete or run.count()["error"]):
        outcome = f"NOT SEEN BESIDE {bug}"
    elif expected in kinds and ranks and named != set(ranks):
        outcome = f"NAMES THE RANKS {sorted(named)}"
    elif expected in kinds:
        outcome = "caught" + " by --strict" * hazard + ", stopped early" * bool(run.incomplete)
    elif expected and failed and run.incomplete:
        outcome = f"{STOPPED} {expected}"
    elif run.incomplete or (run.count()["error"] and not failed):
        outcome = "BROKEN RUN"
    elif expected is None:
        outcome = "FALSE ALARM" if failed else "passes"
    else:
        outcome = f"NOT AS {expected}" if failed else "MISSED"
    alone = ["yes" if plain & some else "no" for some in (OUTPUTS, ADDRESSES) if expected]
    findings = ", ".join(sorted(kinds, key=KINDS.index))
    return Line(name, backend, outcome, f"{len(failed)} of {len(run.cases)}", findings, *alone)


def planted(name):
    """The environment of a run with this fault."""
    paths = [str(Path(__file__).parent / "faults"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PLANTED_FAULT": name, "PYTHONPATH": os.pathsep.join(paths)}


def has_its_setup(name, emulated, profile="nightly"):
    entries = read_matrix(emulated, profile).entries
    setups = {entry.setup.name for entry in entries if entry.takes(EXPECTED[name].backend)}
    return EXPECTED[name].engine.partition("/")[0] in setups


def has_its_scenarios(name, emulated):
    """Only a second fault names any."""
    if not (expected := EXPECTED[name]).scenarios:
        return True
    matrix, (setup, graphs) = read_matrix(emulated, "nightly"), expected.engine.split("/")
    entries = assign_scenarios(matrix.entries, matrix.scenarios)
    (entry,) = (each for each in entries if each.setup.name == setup)
    cases = cases_of(EngineSpec(expected.backend, entry.setup, graphs), "ALWAYS", entry.scenarios)
    return set(expected.scenarios) <= {case.scenario.name for case in cases}


def engine_of(name):
    """A second fault's scenarios are known failures only on that very setup."""
    expected = EXPECTED[name]
    return expected.engine.replace("/", "+/") if expected.bug else expected.engine


def try_fault(name, options, one_engine, emulated):
    if not (has_its_setup(name, emulated) and has_its_scenarios(name, emulated)):
        return Line(name, EXPECTED[name].backend, "not run")
    if not (emulated or has_its_setup(name, emulated, "gate")):
        one_engine, options = True, ["--profile=nightly", *options]
    if scenarios := EXPECTED[name].scenarios:
        one_engine, options = True, [*(f"--only={each}" for each in scenarios), *options]
    if one_engine:
        options = ["-n", "0", f"--engine={engine_of(name)}", *options]
    else:
        options = ["-n", str(WORKERS_ON_A_GPU), *options]
    if EXPECTED[name].hazard:
        options = ["--strict", *options]
    line = run_with_fault(name, options)
    if line.outcome.startswith(STOPPED):
        return run_with_fault(name, [*options, "--maxfail=0"])
    return line


def run_with_fault(name, options):
    backend, folder = EXPECTED[name].backend, FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "cgcheck", "run", "--backend", backend, f"--results={folder}"]
    done = subprocess.run(
        [*command, *options],
        env=planted(name),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    (folder / "output.log").write_text(done.stdout)
    if (folder / "results.json").exists():
        return judge(name, read_run(folder))
    absent = f"{backend} cannot run here" in done.stdout
    return Line(name, backend, "not run" if absent else "BROKEN RUN")


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    given = [name for name in arguments[:split] if name != ONE_ENGINE]
    try:
        names = [choose("fault", name, EXPECTED) for name in given] or list(EXPECTED)
    except BadInput as error:
        sys.exit(str(error))
    header = [field.replace("_", " ").capitalize() for field in Line._fields]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    good = True
    gpus = () if "--emulate" in arguments else visible_gpus()
    one_engine = ONE_ENGINE in arguments[:split] or not gpus  # Emulation is slow.
    options = [*([] if gpus else ["--profile=nightly"]), *arguments[split + 1 :]]
    side_by_side = engines_that_fit(gpus) // (1 if one_engine else WORKERS_ON_A_GPU)
    with ThreadPoolExecutor(max(1, side_by_side)) as pool:
        for line in pool.map(lambda name: try_fault(name, options, one_engine, not gpus), names):
            print("|", " | ".join(line), "|", flush=True)
            good &= line.outcome.startswith(GOOD)
    print(f"\nDevice: {gpus[0].name if gpus else 'emulated'}. Each run's results are in {FOLDER}.")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
