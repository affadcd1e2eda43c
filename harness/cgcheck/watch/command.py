"""Runs the user's command with the plugin turned on, and sums up what its workers have seen."""

import functools
import shutil
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from cgcheck.core.errors import BadInput, Status
from cgcheck.core.live import Outputs
from cgcheck.core.text import counted, printable
from cgcheck.process.trees import guarded
from cgcheck.results.folder import OF_A_WATCH, claimed
from cgcheck.results.ownership import STEPS, WORKER_RESULTS
from cgcheck.results.run import Run
from cgcheck.results.stale import FILE_NAME, mark_stale
from cgcheck.session.live.environment import require_the_plugin, watching
from cgcheck.session.live.files import joined

_PASSED_ON = {
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
}
_FROM_A_TERMINAL = 0x80
"""SI_KERNEL. A terminal signals the command itself, as it is in the same process group."""
_SECONDS_TO_SAVE = 0.5
"""A server that is told to end kills its workers at once, before they have saved its last steps."""
_UNWATCHED = (
    "no vLLM worker was watched: none got through its start, or its Python does not have cgcheck "
    "installed"
)


def watch(command: list[str], folder: Path, outputs: Outputs) -> int:
    if not shutil.which(command[0]):
        raise BadInput(f"there is no command {command[0]!r}")
    require_the_plugin()
    inputs = [Path(word.rpartition("=")[2]) for word in command]
    with claimed(folder, OF_A_WATCH, inputs) as results:
        mark_stale(folder, _UNWATCHED)
        results.remove(STEPS, WORKER_RESULTS)
        status = _run(command, watching(folder, outputs))
        run = joined(folder)
    unchecked = _why_unchecked(run, outputs)
    for line in [*([f"error: {unchecked}"] if unchecked else []), *_summary(run, folder)]:
        print(f"cgcheck watch: {printable(line)}", file=sys.stderr)
    if run and run.count()["fail"]:
        return Status.FAILED
    return status or (Status.BROKEN if unchecked else Status.PASSED)


def _why_unchecked(run: Run | None, outputs: Outputs) -> str:
    if not run:
        return _UNWATCHED
    if run.incomplete or not run.cases:
        return run.incomplete or "no step ran, so nothing was checked"
    graphed = [case for case in run.cases if case.mode != "eager"]
    if outputs.every and graphed and not any(case.reruns for case in graphed):
        return "no step could be rerun, so no output was checked"
    return ""


def _run(command: list[str], environment: Mapping[str, str]) -> int:
    """Gives its status as a shell would."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        unblock = functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        with guarded(command, unblock, env=environment, close_fds=False) as child:
            while (code := child.poll()) is None:
                got = signal.sigwaitinfo(awaited)
                if got.si_signo != signal.SIGCHLD and got.si_code != _FROM_A_TERMINAL:
                    time.sleep(_SECONDS_TO_SAVE)
                    child.send_signal(got.si_signo)
    except OSError as error:
        raise BadInput(f"cannot run {command[0]!r}: {error.strerror}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return code if code >= 0 else 128 - code


def _summary(run: Run | None, folder: Path) -> list[str]:
    if not run:
        return []
    findings = sum(len(case.findings) for case in run.cases)
    steps = sum(case.steps for case in run.cases)
    replayed = sum(case.steps for case in run.cases if case.mode != "eager")
    tally = f"{counted(findings, 'finding')} in {counted(steps, 'step')} of all workers"
    reruns = sum(case.reruns for case in run.cases)
    tally += f", {replayed:,} of them under graphs" + (f" and {reruns:,} rerun" if reruns else "")
    return [
        f"Not checked: {'; '.join(run.not_checked)}",
        f"{tally} ({run.environment.text})",
        f"Results: {folder / FILE_NAME}",
        *run.advice,
    ]
