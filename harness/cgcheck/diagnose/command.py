"""`cgcheck diagnose` from its options to its exit status."""

import argparse
import contextlib
import functools
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun, Status
from cgcheck.core.files import write_atomically
from cgcheck.core.secrets import revealed
from cgcheck.core.text import say_since
from cgcheck.diagnose import verdict
from cgcheck.diagnose.diagnosis import Diagnosis, Request
from cgcheck.diagnose.forms import read_line
from cgcheck.diagnose.real.command import conclude
from cgcheck.diagnose.real.diagnosis import RealDiagnosis
from cgcheck.diagnose.real.traffic import Amount
from cgcheck.planning.host import launch_vllm, usable_gpus
from cgcheck.planning.options import check_hang_timeout, read_own_scenarios
from cgcheck.planning.selection import Selection
from cgcheck.process.launcher import interrupt_on_sigterm
from cgcheck.results.folder import ResultsFolder, claimed
from cgcheck.results.ownership import FAILING, stamped
from cgcheck.results.run import FORMAT, Run
from cgcheck.results.stale import FILE_NAME, mark_stale
from cgcheck.session.live.environment import require_the_plugin

_MOST_MINUTES, _MOST_STEPS, _MOST_WORKERS = 1_000_000, 1_000_000_000, 256


def diagnose(options: argparse.Namespace) -> Status:
    request = _request(options)
    os.environ.update(revealed(dict(request.line.variables)))
    gpus = usable_gpus(options.emulate, options.require_gpu)
    if options.real:
        require_the_plugin()
        if not (gpus or options.emulate):
            raise BrokenRun("--real starts the deployment itself, and no NVIDIA GPU is visible")
    say = functools.partial(say_since, time.monotonic())
    inputs = [Path(file).expanduser() for file in options.scenarios]
    with (
        interrupt_on_sigterm(),
        claimed(options.results, inputs=inputs) as folder,
        open(os.dup(2), "wb") as notices,
    ):
        mark_stale(folder.path)
        if options.real:
            amount = Amount(request.seconds, options.steps, request.seed)
            real = RealDiagnosis(request.line, amount, request.hang_timeout, gpus, say)
            return conclude(real, folder, say)
        with launch_vllm(not gpus, notices.fileno()) as launcher:
            try:
                diagnosis = Diagnosis(request, launcher, gpus, say)
            except BadInput as error:  # Its user has given no option of that name.
                raise BadInput(str(error).replace("--model ", "the model ", 1)) from None
            with contextlib.closing(diagnosis.workers):
                return _conclude(diagnosis, folder, say)


def _request(options: argparse.Namespace) -> Request:
    if not 0 <= options.minutes <= _MOST_MINUTES:
        raise BadInput(f"--minutes must be from 0 to {_MOST_MINUTES:,}")
    if options.workers is not None and not 0 < options.workers <= _MOST_WORKERS:
        raise BadInput(f"--workers must be from 1 to {_MOST_WORKERS}")
    if not 0 <= options.steps <= _MOST_STEPS:
        raise BadInput(f"--steps must be from 0 to {_MOST_STEPS:,}")
    if options.steps and not options.real:
        raise BadInput("--steps is for --real")
    if options.real and (options.scenarios or options.batch or options.workers):
        raise BadInput(
            "--scenarios, --batch and --workers are for a twin; --real has its own traffic"
        )
    check_hang_timeout(options.hang_timeout)
    # The line says what the engine is, whatever a scenario's own table does.
    scenarios = tuple(replace(each, engine=None) for each in read_own_scenarios(options))
    seed = random.randrange(1 << 30) if options.seed is None else options.seed
    seconds, patience = 60 * options.minutes, options.hang_timeout
    return Request(read_line(options.words), scenarios, seconds, seed, options.workers, patience)


def _conclude(diagnosis: Diagnosis, folder: ResultsFolder, say: Callable[[str], None]) -> Status:
    """An interruption loses neither the failures so far, nor what has been tried."""
    attempts: list[verdict.Attempt] = []
    stopped = ""
    try:
        diagnosis.check()
        if diagnosis.trial.having("fail"):
            _report(diagnosis, folder, attempts, "")
            diagnosis.name_bugs()
            file = folder.name_for(FAILING, "failing").name
            say(" ".join(verdict.advice(diagnosis.trial, (), diagnosis.bugs, (), file)))
            attempts.extend(diagnosis.attempts())
    except KeyboardInterrupt:
        stopped = "interrupted"
    diagnosis.workers.close()
    print(_report(diagnosis, folder, attempts, stopped))
    print(f"Results: {folder.path / FILE_NAME}", file=sys.stderr)
    if stopped and not diagnosis.trial.having("fail"):
        return Status.INTERRUPTED
    return verdict.status(diagnosis.trial, diagnosis.gaps)


def _report(
    diagnosis: Diagnosis, folder: ResultsFolder, attempts: list[verdict.Attempt], stopped: str
) -> str:
    """Saves the results, and gives the text for the terminal."""
    twin, trial, gaps = diagnosis.twin, diagnosis.trial, diagnosis.gaps
    failures, file = trial.having("fail"), folder.name_for(FAILING, "failing")
    advice = verdict.advice(trial, gaps, diagnosis.bugs, attempts, file.name)
    if stopped and not failures:
        advice = [verdict.INTERRUPTED]
    elif stopped:
        advice = [line for line in advice if line != verdict.NONE_PASSED]
    run = Run(
        format=FORMAT,
        environment=twin.resolved.environment,
        incomplete=stopped or ("" if failures else verdict.why_no_verdict(trial, gaps)),
        selection=Selection(model=diagnosis.models.published.name, command="diagnose"),
        shrunk=tuple(twin.changes),
        not_checked=verdict.not_checked(gaps),
        advice=tuple(advice),
        engines=list(trial.engines.values()),
        cases=[outcome.case for outcome in trial.outcomes],
    )
    folder.remove(FAILING)  # Before the results by which an earlier release's file is known.
    folder.replace_run(run)
    for outcome in trial.outcomes:
        folder.add_log(outcome.planned.engine.id, outcome.log)
    if failing := {each.planned.scenario.slug: each.planned.scenario for each in failures}:
        write_atomically(file, stamped(file.name, failing.values()))
    return verdict.render(twin, trial, gaps, advice, attempts[-1].line if attempts else "")
