"""`cgcheck diagnose --real` from its request to its exit status."""

import contextlib
import sys
from collections.abc import Callable

from cgcheck.core.errors import Status
from cgcheck.core.files import write_atomically
from cgcheck.core.secrets import hidden
from cgcheck.core.survey import Environment
from cgcheck.diagnose.real import verdict
from cgcheck.diagnose.real.coverage import describe_coverage
from cgcheck.diagnose.real.diagnosis import RealDiagnosis
from cgcheck.diagnose.verdict import INTERRUPTED, NONE_PASSED, Attempt
from cgcheck.planning.selection import Selection
from cgcheck.results.folder import ResultsFolder, log_of
from cgcheck.results.ownership import FAILING, stamped
from cgcheck.results.run import FORMAT, Case, Run
from cgcheck.results.stale import FILE_NAME


def conclude(diagnosis: RealDiagnosis, folder: ResultsFolder, say: Callable[[str], None]) -> Status:
    """An interruption loses neither the findings so far, nor what has been tried."""
    trial, attempts, stopped = diagnosis.trial, list[Attempt](), True
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(diagnosis):
        diagnosis.check()
        if trial.findings:
            _report(diagnosis, folder, attempts, stopped=False)
            say(" ".join(verdict.advice(trial, diagnosis.bugs, ())))
            attempts.extend(diagnosis.attempts())
        stopped = False
    print(_report(diagnosis, folder, attempts, stopped))
    print(f"Results: {folder.path / FILE_NAME}", file=sys.stderr)
    if trial.findings:
        return Status.FAILED
    return (
        Status.INTERRUPTED if stopped else Status.BROKEN if trial.why_no_verdict else Status.PASSED
    )


def _report(
    diagnosis: RealDiagnosis, folder: ResultsFolder, attempts: list[Attempt], stopped: bool
) -> str:
    """Saves the results, and gives the text for the terminal."""
    trial, facts = diagnosis.trial, diagnosis.trial.facts
    advice = verdict.advice(trial, diagnosis.bugs, attempts)
    if stopped:
        advice = (
            [each for each in advice if each != NONE_PASSED] if trial.findings else [INTERRUPTED]
        )
    unchecked = tuple(verdict.not_checked(trial, diagnosis.gaps))
    engine = f"{facts.backend}/real/{facts.graphs}" if facts else "UNKNOWN/real/NONE"
    cases = list(trial.run.cases if trial.run else ())
    if facts and trial.death and not trial.failures:
        name, findings = f"{engine}/{trial.death.kind}", (trial.death,)
        cases.append(Case(name, facts.backend, "eager", "mixed", None, "fail", findings))
    why = "interrupted" if stopped else "" if trial.findings else trial.why_no_verdict
    run = Run(
        format=FORMAT,
        environment=facts.environment if facts else Environment("unknown"),
        incomplete=why,
        selection=Selection(model=hidden(facts.serving.model) if facts else "", command="diagnose"),
        not_checked=unchecked,
        advice=(*advice, *describe_coverage(trial.reports)),
        cases=cases,
    )
    file = folder.name_for(FAILING, "failing")
    folder.remove(FAILING)
    folder.replace_run(run)
    folder.add_log(engine, trial.log)
    if trial.failing:
        write_atomically(file, stamped(file.name, [trial.failing]))
    advice += [f"The server's log: {log_of(folder.path, engine)}"] if trial.findings or why else []
    return verdict.render(trial, unchecked, advice, attempts[-1].line if attempts else "")
