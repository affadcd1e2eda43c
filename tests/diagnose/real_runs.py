"""Runs `cgcheck diagnose --real` on emulated servers."""

import signal

from msgspec.structs import replace

from cgcheck.core.limits import Limits
from cgcheck.results.run import read_run
from tests.engines import SETUPS
from tests.processes import CGCHECK, environment, finish, marked, start, until
from tests.serve_lines import line_of

REAL = [*CGCHECK, "diagnose", "--real", "--results=out", "--minutes=0", "--seed=1"]
LIMITS = Limits(4, 48, 24, capture_sizes=(4,))


def command(setup, graphs, fault="", **options):
    line = line_of(replace(SETUPS[setup], limits=LIMITS), None, graphs, emulated=True)
    return command_of(line.changed(**options), fault)


def command_of(line, fault=""):
    patches = [fault, *(each for each in line.patches if each != "ranks-share-a-gpu")]
    variables = line.variables | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    patched = environment("+".join(filter(None, patches)), **variables)
    return [*REAL, "--emulate", "--", *line.words], patched


def first_verdict(folder, setup, graphs, fault, **options):
    return first_verdict_of(folder, *command(setup, graphs, fault, **options))


def first_verdict_of(folder, words, variables):
    """The fault would fail every other line too, so the search is interrupted."""
    process = start(words, folder, variables)
    for line in process.stdout:
        if "Your deployment is affected" in line:
            process.send_signal(signal.SIGINT)
            break
    status, output = finish(process)
    assert status == 1, output
    until(lambda: not marked(variables))
    findings = [finding for case in read_run(folder / "out").cases for finding in case.findings]
    return findings, " ".join(output.split())
