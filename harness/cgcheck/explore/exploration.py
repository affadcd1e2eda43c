"""One exploration: checks its options, starts the workers, and shows their progress."""

import argparse
import contextlib
import functools
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun, Status
from cgcheck.core.files import check_writable
from cgcheck.core.text import say_since
from cgcheck.explore.bug_report import BugReport
from cgcheck.explore.combining import Combiner
from cgcheck.explore.rounds import Round, given_rounds, plain_rounds
from cgcheck.explore.search import Search
from cgcheck.explore.summary import pair_lines, progress, summary
from cgcheck.explore.trials import ERROR, TrialRunner
from cgcheck.planning.host import open_host
from cgcheck.planning.options import read_options
from cgcheck.planning.plan import Plan, make_plan
from cgcheck.process.launcher import interrupt_on_sigterm
from cgcheck.results.known_files import with_known_bugs
from cgcheck.session.machine import machine_of
from cgcheck.session.workers import Workers

_DEFAULT_MINUTES = 5
_MOST, _MOST_WORKERS = 1_000_000, 256
_OF_A_SEARCH = ("minutes", "rounds", "seed", "combine")


def explore(options: argparse.Namespace) -> Status:
    _check(options)
    check_writable(options.results.expanduser())
    run_options = with_known_bugs(read_options(options, options.strict), options)
    if options.scenarios:  # Whoever brings one wants it shrunk, even if its failure is known.
        run_options = replace(run_options, known=())
    say = functools.partial(say_since, time.monotonic())
    say("importing vLLM")
    with interrupt_on_sigterm(), open_host(run_options, notices=None) as host:
        return _explore(make_plan(run_options, host), options, say)


def _check(options: argparse.Namespace) -> None:
    searching = [f"--{n}" for n in _OF_A_SEARCH if vars(options)[n] is not None]
    if options.scenarios and searching:
        raise BadInput(f"--from generates nothing, so it takes no {searching[0]}")
    if options.only and not options.scenarios:
        raise BadInput("--only picks a scenario of the file that --from names")
    for name in ("minutes", "rounds"):
        if (value := vars(options)[name]) is not None and not 0 < value <= _MOST:
            raise BadInput(f"--{name} must be above 0, and at most {_MOST:,}")
    if options.workers is not None and not 0 < options.workers <= _MOST_WORKERS:
        raise BadInput(f"--workers must be from 1 to {_MOST_WORKERS}")


def _explore(plan: Plan, options: argparse.Namespace, say: Callable[[str], None]) -> Status:
    if plan.incomplete:
        raise BrokenRun(plan.incomplete)
    seed = random.randrange(1 << 30) if options.seed is None else options.seed
    share = options.combine or (
        "none" if plan.selection.engines or plan.selection.model else "half"
    )
    combiner = None if options.scenarios else Combiner(plan, seed, share != "none")
    if not combiner:
        rounds, minutes = given_rounds(plan), math.inf
        origin = "cgcheck found it with a scenario that it was given."
    else:
        if share != "none":
            combiner.ask_config(say)
        rounds = itertools.islice(_rounds(plan, seed, combiner, share), options.rounds)
        minutes = options.minutes or (math.inf if options.rounds else _DEFAULT_MINUTES)
        origin = f"cgcheck explore found it with the seed {seed}."
        say(f"exploring with --seed {seed}")
    folder = options.results.expanduser()
    search = Search(rounds, functools.partial(BugReport, plan, folder, origin, say), 60 * minutes)

    def note_progress() -> None:
        with search.lock:
            say(progress(search))
            ran = search.coverage.pairs.copy()
        if combiner:
            combiner.save(ran)

    try:
        fit = plan.workers_for_combinations if combiner and share != "none" else plan.workers
        _run(search, plan, options.workers or fit, say, note_progress)
    finally:
        print(summary(search, plan.host.survey.environment, with_edges=not options.scenarios))
        if combiner:
            combiner.save(search.coverage.pairs)
            print(pair_lines(combiner.tally(search.coverage.pairs), combiner.refusals))
    if not options.scenarios:
        print(f"Seed: {seed}")
    elif not (search.reports or search.stopped.is_set()):
        print("No scenario of the file fails here, so there is nothing to shrink.")
    if any(report.symptom.kind != ERROR for report in search.reports):
        return Status.FAILED
    if search.stopped.is_set():
        return Status.INTERRUPTED
    if not (search.reports or search.coverage.steps):
        raise BrokenRun("no step ran, as no engine started in time or took its setup")
    return Status.BROKEN if search.reports else Status.PASSED


def _rounds(plan: Plan, seed: int, combiner: Combiner, share: str) -> Iterator[Round]:
    plain, combined = plain_rounds(plan, seed), combiner.rounds()
    sources = {"none": [plain], "half": [plain, combined], "all": [combined]}[share]
    return itertools.chain.from_iterable(zip(*sources, strict=False))


def _run(
    search: Search, plan: Plan, count: int, say: Callable[[str], None], note: Callable[[], None]
) -> None:
    with contextlib.closing(Workers(machine_of(plan), count)) as workers:
        try:
            runners = (functools.partial(TrialRunner, plan, n) for n in range(count))
            workers.wait([workers.submit(functools.partial(search.work, r)) for r in runners], note)
            note()
        except KeyboardInterrupt:
            search.stopped.set()
            say("stopping")
        except BaseException:
            search.stopped.set()
            raise
