"""`cgcheck repro` from its options to its files."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

from cgcheck.core.errors import BadInput, Status
from cgcheck.core.files import check_writable, write_atomically
from cgcheck.core.spec import PlainEngine
from cgcheck.core.text import printable, say_since
from cgcheck.planning.arguments import add_run_options
from cgcheck.planning.host import Host, open_host
from cgcheck.planning.machine import GPU_BYTES_AN_ENGINE, first_gpu, gpus_of_worker
from cgcheck.planning.options import RunOptions, read_options
from cgcheck.planning.plan import make_plan
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.group import ask
from cgcheck.process.launcher import interrupt_on_sigterm
from cgcheck.repro.attempt import Attempt, attempt
from cgcheck.repro.issue import issue_text
from cgcheck.repro.script import (
    WRONG,
    deaths,
    engines_to_try,
    hangs,
    of_graphs,
    require_scriptable,
    scripts,
    title,
)
from cgcheck.results.lookup import wrong_cases
from cgcheck.results.run import Case, Run, read_run

SCRIPT, ISSUE = "repro.py", "issue.md"


def repro(results: Path, given: str | None, folder: Path) -> Status:
    run = read_run(results)
    case = min(wrong_cases(run, given, ("fail", "known")), key=_effort)
    options = _options_of(case, run)
    if taken := [name for name in (SCRIPT, ISSUE) if (folder / name).exists()]:
        raise BadInput(f"{folder / taken[0]} exists; delete it, or name another folder")
    check_writable(folder)
    say = functools.partial(say_since, time.monotonic())
    say(f"reading {case.id}")
    with interrupt_on_sigterm(), open_host(options, None) as host:
        planned = _planned(case, options, host)
        require_scriptable(planned, case)
        environment = host.survey.environment
        engines: list[PlainEngine] = [
            ask(Path(host.launcher), spec, first_gpu(host.gpus))
            for spec in engines_to_try(planned.engine)
        ]
    ranks = planned.engine.setup.ranks.count
    gpu = ",".join(gpus_of_worker(host.gpus, GPU_BYTES_AN_ENGINE, 0)[:ranks]) or None
    allowed = next((e.tolerance for e in run.engines if e.id == case.engine), 0)
    for script in (s for e in engines for s in scripts(planned, case, e, environment, allowed)):
        say(f"trying {script.method}")
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, SCRIPT)).write_text(script.text, encoding="utf-8")
            tried = attempt(file, gpu)
            if not (shown := _shown(case, tried)):
                say(f"that does not show it: {tried.output.rpartition(chr(10))[2]}")
                continue
            needs_graphs = of_graphs(case) or (hangs(case) and case.mode != "eager")
            if needs_graphs and attempt(file, gpu, "--eager").status:
                say("that fails without graphs too; if the case does, give one of eager mode")
                continue
        text = issue_text(title(planned, case), case, environment, script, shown)
        write_atomically(folder / SCRIPT, script.text.encode())
        write_atomically(folder / ISSUE, text.encode())
        print(*map(printable, shown.splitlines()), sep="\n")
        how = "under emulation; confirm it on a GPU" if environment.emulated else "on this GPU"
        print(f"{folder / SCRIPT} shows it {how}. {script.reach}")
        print(f"The text of an issue is in {folder / ISSUE}.")
        return Status.PASSED
    print(f"No script has shown {printable(case.id)}, and none was written.")
    return Status.FAILED


def _effort(case: Case) -> tuple[bool, bool, int]:
    """A new failure with wrong rows in a small batch makes the best report."""
    mismatch = any(finding.kind.endswith("-mismatch") for finding in case.findings)
    requests = sum(len(step.requests) for step in case.errors)
    return case.verdict != "fail", not mismatch, requests or len(case.id)


def _options_of(case: Case, run: Run) -> RunOptions:
    """Those of its `Repeat:` command. Results are data, so they cannot let a model's code run."""
    parser = argparse.ArgumentParser(exit_on_error=False, add_help=False)
    add_run_options(parser.add_argument)
    try:
        options, _ = parser.parse_known_args(case.repeat)
    except argparse.ArgumentError as error:
        raise BadInput(f"{case.id}: its command cannot be read: {error}") from None
    if not case.repeat or options.trust_remote_code:
        why = "a model with code of its own" if case.repeat else "a case without a `repeat`"
        raise BadInput(f"{case.id}: no script can be written for {why}")
    options.require_gpu = not run.environment.emulated
    return read_options(options, strict=False)


def _planned(case: Case, options: RunOptions, host: Host) -> PlannedCase:
    """A scenario that `--batch` spells has that for its name."""
    cases = make_plan(options, host).cases
    if not (found := next((each for each in cases if each.engine.id == case.engine), None)):
        raise BadInput(f"this matrix has no engine {case.engine} any more")
    return found


def _shown(case: Case, tried: Attempt) -> str:
    """What the script has printed, if it has failed as the case did. Else it met another bug."""
    causes = [finding.message for finding in deaths(case)]
    if tried.status in (None, 0, WRONG):
        return tried.output if tried.status == WRONG else ""
    if tried.hung:
        return tried.output if hangs(case) else ""
    if tried.status != 1:
        return next((cause for cause in causes if "killed by" in cause), "")
    return next(filter(None, map(tried.traceback_of, causes)), "")
