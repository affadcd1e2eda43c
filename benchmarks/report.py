"""Times `cgcheck report`, in all three forms, on two made-up runs."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cgcheck.core.files import MAX_JSON_BYTES
from cgcheck.core.finding import Finding
from cgcheck.core.spec import MODES
from cgcheck.core.survey import Environment
from cgcheck.results.run import FORMAT, Case, EngineRecord, Run, StepErrors, result_file, write_run

CASES, CASES_AN_ENGINE = 20_000, 100
MOST_SECONDS, MOST_MEGABYTES = 5, 500
"""For that many cases. Both may grow as the cases do."""


def made_up_run(count: int, failing_share: float) -> Run:
    seeded = random.Random(0)
    cases = [_case(number, seeded.random() < failing_share, seeded) for number in range(count)]
    fields = tuple(f"field_{number} of model.layers.0.self_attn.attn" for number in range(40))
    engines = [
        EngineRecord(engine, "ALWAYS", "FULL", 0.01, 0.03, fields)
        for engine in {case.engine for case in cases}
    ]
    return Run(format=FORMAT, environment=Environment("made up"), engines=engines, cases=cases)


def _case(number: int, fails: bool, seeded: random.Random) -> Case:
    engine = number // CASES_AN_ENGINE
    backend, mode = f"BACKEND_{engine % 20}", MODES[engine % len(MODES)]
    identity = (f"{backend}/setup-{engine}/FULL/scenario-{number}", backend, mode)
    if not fails:
        return Case(*identity, "decode", True, "pass", (), error=seeded.random() / 100)
    step = "step 3 of 3: 16q1s300, padded to 32 requests"
    findings = (
        Finding("moved-pointer", "x" * 190, step, False, f"field_{number % 5}", "0x7f00", "0x7f80"),
        Finding("output-mismatch", "x" * 100, step),
        Finding("reference-mismatch", "x" * 100, step),
    )
    errors = tuple(
        StepErrors(f"step {n} of 3", tuple(range(16)), (round(seeded.random(), 3),) * 16)
        for n in (1, 2, 3)
    )
    repeat = ("--backend", backend, "--mode", mode, "--batch", "16q1s298,16q1s299,16q1s300")
    return Case(*identity, "decode", True, "fail", findings, "", 1.0, repeat, errors)


def measure(folder: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of the command, from its start to its end."""
    command = [sys.executable, "-m", "cgcheck", "report", f"{folder}/old", f"{folder}/new"]
    command += ["--markdown", f"{folder}/report.md", "--html", f"{folder}/report.html"]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1) or not (folder / "report.html").exists():
        sys.exit("the report did not finish")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=CASES, metavar="N", help="of each run")
    count, within = parser.parse_args().cases, True
    scale = max(1, count / CASES)
    for share in (0, 0.1, 1):
        with tempfile.TemporaryDirectory() as scratch:
            write_run(Path(scratch, "old"), made_up_run(count, 0))
            write_run(Path(scratch, "new"), made_up_run(count, share))
            print(f"{count:,} cases, {share:4.0%} regressed:", end=" ", flush=True)
            if result_file(Path(scratch, "new")).stat().st_size > MAX_JSON_BYTES:
                print("larger than a result file may be")
                continue
            seconds, megabytes = measure(Path(scratch))
        print(f"{seconds:.1f} s, {megabytes:.0f} MB")
        within &= seconds <= scale * MOST_SECONDS and megabytes <= scale * MOST_MEGABYTES
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
