"""Each worker keeps a result file of its own, and results.json is the sum of them."""

import itertools
import os
import re
import socket
import uuid
from pathlib import Path

import filelock
from msgspec.structs import replace

from cgcheck.results.ownership import LOCK, WORKER_RESULTS, WORKERS
from cgcheck.results.run import Case, Run, read_run, write_run


def new_worker_folder(folder: Path) -> Path:
    host = re.sub(r"[^\w.-]", "-", socket.gethostname())
    return folder / WORKERS / f"{host}-{os.getpid()}-{uuid.uuid4().hex[:6]}"


def save_worker(own: Path, run: Run) -> None:
    write_run(own, run)
    with filelock.FileLock(own.parent / LOCK):
        if whole := joined(own.parent.parent):
            write_run(own.parent.parent, whole)


def joined(folder: Path) -> Run | None:
    if not (runs := list(map(read_run, WORKER_RESULTS.ours(folder)))):
        return None
    cases: dict[str, Case] = {}
    for case in (case for run in runs for case in run.cases):
        # A command may start one engine after another.
        names = itertools.chain([case.id], (f"{case.id}-{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in cases)
        cases[name] = replace(case, id=name)
    return replace(
        max(runs, key=lambda run: len(run.cases)),
        incomplete="; ".join(dict.fromkeys(run.incomplete for run in runs if run.incomplete)),
        not_checked=tuple(dict.fromkeys(line for run in runs for line in run.not_checked)),
        advice=tuple(dict.fromkeys(line for run in runs for line in run.advice)),
        cases=list(cases.values()),
    )
