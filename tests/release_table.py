"""`make releases`: runs a few emulated cases on each supported release of vLLM, as a table.

python -m tests.release_table [RELEASE ...]

Each release gets an environment of its own in .releases/, with the packages that it pins.
"""

import os
import subprocess
import sys
from pathlib import Path

import uv

from cgcheck.planning.plan import LEFT_OUT
from cgcheck.results.run import read_run

RELEASES = "0.30.0", "0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0"
ENVIRONMENTS, FOLDER = Path(".releases"), Path("results/releases")
IDLE = "--only=drafts around an idle step"
COLUMNS = {
    "Eager, piecewise and full": ["--engine=llama+", "--only=decode 3", "--only=mixed 11"],
    "N-gram drafts": ["--engine=drafts+", IDLE],
    "Draft model": ["--engine=drafter", IDLE],
    "EAGLE3": ["--engine=eagle3", IDLE],
    "vLLM's scheduler": ["--engine=served", "--only=decode 3"],
    "Two ranks": ["--engine=tp2", "--only=decode 3"],
}
GOOD = "pass", "left out"


def python_with(release):
    home = ENVIRONMENTS / release
    if not (home / "ready").exists():
        tool = uv.find_uv_bin()
        subprocess.run(
            [tool, "venv", "-q", "--clear", "--python", sys.executable, home], check=True
        )
        packages = "-r", "pyproject.toml", f"vllm=={release}"
        subprocess.run([tool, "pip", "install", "-q", "--python", home, *packages], check=True)
        (home / "ready").touch()
    return home / "bin/python"


def outcome(release, number, options):
    (folder := FOLDER / f"{release}-{number}").mkdir(parents=True, exist_ok=True)
    command = [python_with(release), "-m", "cgcheck", "run", "-n0", "--emulate", *options]
    command += ["--profile=nightly", "--backend=TRITON_ATTN", f"--results={folder}"]
    # Without bytecode, each run would compile vLLM and PyTorch anew.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    (folder / "output.log").write_bytes(done.stdout)
    if done.returncode:
        return "left out" if LEFT_OUT.encode() in done.stdout else f"STATUS {done.returncode}"
    run = read_run(folder)
    return "pass" if run.environment.vllm == release and run.count()["pass"] else "NO PASS"


def main(releases):
    if unknown := set(releases) - set(RELEASES):
        sys.exit(f"{min(unknown)} is not among the supported releases: {', '.join(RELEASES)}")
    print("| vLLM |", " | ".join(COLUMNS), "|\n|" + "---|" * (1 + len(COLUMNS)))
    good = True
    for release in releases or RELEASES:
        row = [outcome(release, *column) for column in enumerate(COLUMNS.values())]
        print("|", " | ".join([release, *row]), "|", flush=True)
        good &= all(cell in GOOD for cell in row)
    print(f"\nDevice: emulated. Each run's results are in {FOLDER}.")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
