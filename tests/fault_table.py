"""`make faults`: runs the gate's cases of a backend against each planted fault, as a table.

python -m tests.fault_table [NAME ...] [-- OPTIONS OF cgcheck run]
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from harness.errors import BadInput, choose
from harness.finding import KINDS
from harness.machine import visible_gpus
from harness.results.run import read_run
from tests.faults.planted_faults.catalogue import EXPECTED

FOLDER = Path("results/faults")
OUTPUTS = {"output-mismatch", "reference-mismatch"}
ADDRESSES = {"moved-pointer", "changed-layout"}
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
    backend, expected = EXPECTED[name]
    failed = [case for case in run.cases if case.verdict == "fail"]
    kinds = {f.kind for case in failed for f in case.findings if not f.hazard}
    if run.incomplete or (run.count()["error"] and not failed):
        outcome = "BROKEN RUN"
    elif expected is None:
        outcome = "FALSE ALARM" if failed else "passes"
    elif expected in kinds:
        outcome = "caught"
    else:
        outcome = f"NOT AS {expected}" if failed else "MISSED"
    alone = ["yes" if kinds & some else "no" for some in (OUTPUTS, ADDRESSES) if expected]
    findings = ", ".join(sorted(kinds, key=KINDS.index))
    return Line(name, backend, outcome, f"{len(failed)} of {len(run.cases)}", findings, *alone)


def try_fault(name, options):
    backend, folder = EXPECTED[name].backend, FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").unlink(missing_ok=True)
    paths = [str(Path(__file__).parent / "faults"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PLANTED_FAULT": name, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "harness", "run", "--backend", backend, f"--results={folder}"]
    done = subprocess.run(
        [*command, "--deep", *options],
        env=env,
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
    try:
        names = [choose("fault", name, EXPECTED) for name in arguments[:split]] or list(EXPECTED)
    except BadInput as error:
        sys.exit(str(error))
    header = [field.replace("_", " ").capitalize() for field in Line._fields]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    good = True
    for name in names:
        line = try_fault(name, arguments[split + 1 :])
        print("|", " | ".join(line), "|", flush=True)
        good &= line.outcome in GOOD
    gpus = () if "--emulate" in arguments else visible_gpus()
    print(f"\nDevice: {gpus[0].name if gpus else 'emulated'}. Each run's results are in {FOLDER}.")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
