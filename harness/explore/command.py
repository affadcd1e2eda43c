"""The command: reads its options, starts the workers, and shows progress until they are done."""

import argparse
import contextlib
import functools
import itertools
import math
import random
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from msgspec.structs import replace

from harness.errors import BadInput, BrokenRun
from harness.explore.dossier import Dossier
from harness.explore.lab import ERROR, Lab
from harness.explore.rounds import generated_rounds, given_rounds
from harness.explore.search import Search
from harness.explore.summary import progress, summary
from harness.machine import engines_that_fit, places
from harness.plugin.options import Request, request_of
from harness.plugin.plan import Plan, make_plan
from harness.plugin.site import open_site, site_matrix
from harness.report.text import printable

_FOUND, _BROKEN, _INTERRUPTED = 1, 3, 130
_DEFAULT_MINUTES = 5
_MOST, _MOST_WORKERS = 1_000_000, 256
_SECONDS_BETWEEN_LINES = 10


def explore(options: argparse.Namespace) -> int:
    request = _request(options)
    say = functools.partial(_say, time.monotonic())
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        say("importing vLLM")
        site, launcher = open_site(request, notices=None)
        with contextlib.closing(launcher):
            return _explore(make_plan(request, site), options, say)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _request(options: argparse.Namespace) -> Request:
    searching = [f"--{n}" for n in ("minutes", "rounds", "seed") if vars(options)[n] is not None]
    if options.scenarios and searching:
        raise BadInput(f"--from generates nothing, so it takes no {searching[0]}")
    if options.only and not options.scenarios:
        raise BadInput("--only picks a scenario of the file that --from names")
    for name in ("minutes", "rounds"):
        if (value := vars(options)[name]) is not None and not 0 < value <= _MOST:
            raise BadInput(f"--{name} must be above 0, and at most {_MOST:,}")
    if options.workers is not None and not 0 < options.workers <= _MOST_WORKERS:
        raise BadInput(f"--workers must be from 1 to {_MOST_WORKERS}")
    request = request_of(options, options.strict, options.results.expanduser())
    # Whoever brings a scenario wants it shrunk, whether or not its failure is known.
    return replace(request, known=()) if options.scenarios else request


def _explore(plan: Plan, options: argparse.Namespace, say: Callable[[str], None]) -> int:
    if plan.blank.incomplete:
        raise BrokenRun(plan.blank.incomplete)
    matrix = site_matrix(plan.request, plan.site.gpus, plan.site.model)
    seed = random.randrange(1 << 30) if options.seed is None else options.seed
    if options.scenarios:
        rounds, minutes = given_rounds(plan, matrix), math.inf
        origin = "cgcheck found it with a scenario that it was given."
    else:
        rounds = itertools.islice(generated_rounds(plan, matrix, seed), options.rounds)
        minutes = options.minutes or (math.inf if options.rounds else _DEFAULT_MINUTES)
        origin = f"cgcheck explore found it with the seed {seed}."
        say(f"exploring with --seed {seed}")
    folder = options.results.expanduser()
    search = Search(rounds, functools.partial(Dossier, plan, folder, origin, say), 60 * minutes)
    try:
        _run(search, plan, options.workers, say)
    finally:
        print(summary(search, plan.blank, with_edges=not options.scenarios))
    if not options.scenarios:
        print(f"Seed: {seed}")
    elif not (search.dossiers or search.stopped.is_set()):
        print("No scenario of the file fails here, so there is nothing to shrink.")
    if any(dossier.symptom.kind != ERROR for dossier in search.dossiers):
        return _FOUND
    if search.stopped.is_set():
        return _INTERRUPTED
    if not (search.dossiers or search.coverage.steps):
        raise BrokenRun("no step ran, as no engine started in time or took its setup")
    return _BROKEN if search.dossiers else 0


def _run(search: Search, plan: Plan, workers: int | None, say: Callable[[str], None]) -> None:
    workers = workers or engines_that_fit(plan.site.gpus, plan.engine_bytes)
    gpus = itertools.cycle(places(plan.site.gpus, plan.engine_bytes) or [None])
    with ThreadPoolExecutor(workers) as pool:
        try:
            labs = (functools.partial(Lab, plan, next(gpus)) for _ in range(workers))
            busy = {pool.submit(search.work, new_lab) for new_lab in labs}
            while busy:
                done, busy = wait(busy, _SECONDS_BETWEEN_LINES, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                with search.lock:
                    say(progress(search))
        except KeyboardInterrupt:
            search.stopped.set()
            say("stopping")
        except BaseException:
            search.stopped.set()
            raise


def _say(start: float, text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - start), 60)
    # Progress is not worth a finding, should nobody be reading it any more.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"[{minutes}:{seconds:02}] {printable(text)}\n")
        sys.stderr.flush()
