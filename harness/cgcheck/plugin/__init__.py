"""The pytest plugin. It does nothing unless the matrix is among the paths to be collected."""

import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Generator, Iterator
from typing import Any, NoReturn, TypeVar

import msgspec
import pytest
from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun, Status
from cgcheck.core.secrets import adopt_secrets, message_of, secret_variables
from cgcheck.core.text import abridged, counted, printable
from cgcheck.planning.arguments import attach_paths
from cgcheck.planning.cases import running_engines
from cgcheck.planning.costs import Costs, read_costs
from cgcheck.planning.host import Host, open_host
from cgcheck.planning.matrix import CASES
from cgcheck.planning.options import RunOptions, read_options
from cgcheck.planning.plan import Plan, make_plan, with_changes_weighed
from cgcheck.plugin.collector import Collector
from cgcheck.plugin.memory import Memory
from cgcheck.plugin.options import (
    add_options,
    earlier_results,
    is_strict,
    results_folder,
    shows_logs,
    why_no_option,
)
from cgcheck.plugin.runner import Runner
from cgcheck.process.launcher import interrupt_on_sigterm
from cgcheck.report.terminal import render_summary
from cgcheck.results.folder import ResultsFolder, claimed
from cgcheck.results.known_files import with_known_bugs
from cgcheck.results.planned_run import planned_run
from cgcheck.results.resume import Resumed, resumed_from
from cgcheck.results.stale import mark_stale
from cgcheck.results.unchecked import why_unchecked
from cgcheck.session.dealing import groups

_T = TypeVar("_T")
_MATRIX = CASES / "test_matrix.py"
_PLAN = pytest.StashKey[Plan]()
_DURATIONS = pytest.StashKey[Costs]()
_NUMBERS = pytest.StashKey[Iterator[int]]()
_FOLDER = pytest.StashKey[ResultsFolder]()
_RESUMED = pytest.StashKey[Resumed]()
_OPTIONS = pytest.StashKey[RunOptions]()
_WorkerInput = tuple[RunOptions, Costs, Host | None, dict[str, str]]
"""All that a worker needs, so that it reads no file of the controller's."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser) -> None:
    """Only `cgcheck run` loads the plugin this early. pytest would just call these unrecognized."""
    if "--cgcheck-run" in (arguments := early_config.invocation_params.args):
        _, unknown = parser.parse_known_and_unknown_args(arguments)
        if flags := [argument for argument in unknown if argument.startswith("--")]:
            raise pytest.UsageError(why_no_option(flags[0].partition("=")[0]))


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Plans first, because the number of workers depends on the engines."""
    if getattr(config.option, "cgcheck_run", False):
        config.args = [str(_MATRIX), *getattr(config.option, "file_or_dir", [])]
    if _runs_matrix(config) and not hasattr(config, "workerinput"):
        _until_the_end(config, interrupt_on_sigterm())
        with _plain_errors(), _results_kept(config):
            options = with_known_bugs(read_options(config.option, is_strict(config)), config.option)
            config.stash[_OPTIONS] = options
            if options.debug:
                _keep_to_the_terminal(config)
            if _runs_cases_here(config):
                # pytest will redirect these descriptors, and they are meant to be the terminal.
                with open(os.dup(2), "wb") as notices, open(os.dup(0), "rb") as keyboard:
                    terminal = notices.fileno(), keyboard.fileno() if options.debug else None
                    host = _until_the_end(config, open_host(options, *terminal, narrow=True))
                options = config.stash[_OPTIONS] = with_changes_weighed(options, host)
                plan = config.stash[_PLAN] = _less_resumed(config, make_plan(options, host))
                if not (running_engines(plan.cases) and plan.to_run):
                    _end_with_nothing_to_run(config, plan)
            elif config.option.resume:
                raise BadInput("--resume needs this machine's plan, and so local workers")
            elif options.since is not None:
                raise BadInput("--changed reads this machine's checkout, so it needs local workers")
    return (yield)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    plan = config.stash.get(_PLAN, None)
    if not plan or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    seconds = read_costs("durations").get(plan.host.survey.environment.device, {})
    running = [case for case in plan.to_run if not case.unsupported]
    dealt = groups(running, seconds, plan.workers if plan.selection.changed else 1)
    workers = min(plan.workers, len(set(dealt.values())))
    return workers if workers > 1 else 0


def pytest_configure(config: pytest.Config) -> None:
    if "cgcheck" in (workerinput := getattr(config, "workerinput", {})):
        _configure_worker(config, workerinput)
    if _OPTIONS not in config.stash:
        return
    plan = config.stash.get(_PLAN, None)
    if _gateways(config):
        config.option.dist = "loadgroup"
        config.option.loadscopereorder = False  # The workers put the slowest engines first.
        # Workers parse these again, when the results folder exists.
        arguments = attach_paths(config.invocation_params.args)
        config.invocation_params = dataclasses.replace(config.invocation_params, args=arguments)
    elif plan:
        config.pluginmanager.register(Runner(plan, {}, worker=None), "cgcheck-runner")
    if not _is_dry(config):
        memory = Memory(plan.host.survey.package if plan else "")
        resumed = config.stash.get(_RESUMED, Resumed({}))
        collector = Collector(config.stash[_FOLDER], shows_logs(config), memory, resumed)
        if plan:
            collector.introduce(planned_run(plan), len(plan.to_run))
        config.pluginmanager.register(collector, "cgcheck-collector")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """A worker behind a gateway looks at its own machine."""
    stash = node.config.stash
    if _OPTIONS in stash:
        shares = node.gateway.spec.popen and not node.gateway.spec.via and _PLAN in stash
        durations = stash.setdefault(_DURATIONS, read_costs("durations"))
        host = stash[_PLAN].host if shares else None
        inputs = stash[_OPTIONS], durations, host, secret_variables()
        node.workerinput["cgcheck"] = msgspec.json.encode(inputs).decode()
        node.workerinput["cgcheck_number"] = next(stash.setdefault(_NUMBERS, itertools.count()))


def pytest_report_header(config: pytest.Config) -> list[str] | None:
    if not (plan := config.stash.get(_PLAN, None)):
        return None
    cases = counted(len(plan.to_run), "case")
    engines = counted(len(running_engines(plan.to_run)), "engine")
    why = plan.selection.changed.why if plan.selection.changed else ()
    header = f"cgcheck: {cases} on {engines}; {plan.host.survey.environment.text}"
    return [header, *(printable(f"--changed: {line}") for line in why)]


def _less_resumed(config: pytest.Config, plan: Plan) -> Plan:
    resumed = config.stash[_RESUMED] = resumed_from(earlier_results(config), plan)
    options = config.stash[_OPTIONS] = replace(plan.options, resumed=resumed.engines)
    return replace(plan, options=options)


def _end_with_nothing_to_run(config: pytest.Config, plan: Plan) -> NoReturn:
    """`--changed` or `--resume` has left every engine out, which pytest takes for a mistake."""
    run = config.stash[_RESUMED].added_to(planned_run(plan))
    run = replace(run, incomplete=run.incomplete or why_unchecked(run))
    if not _is_dry(config):
        config.stash[_FOLDER].replace_run(run)
        config.stash[_RESUMED].copy_files_to(config.stash[_FOLDER])
    print(render_summary(run, colour=False), end="")
    raise SystemExit(int(Status.BROKEN if run.incomplete else Status.PASSED))


def _keep_to_the_terminal(config: pytest.Config) -> None:
    """No worker is started, and pytest gives back the standard input that it has taken."""
    config.option.numprocesses, config.option.tx = 0, []
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.suspend_global_capture(in_=True)


def _configure_worker(config: pytest.Config, workerinput: dict[str, Any]) -> None:
    given = msgspec.json.decode(workerinput["cgcheck"], type=_WorkerInput)
    options, durations, host, secrets = given
    adopt_secrets(secrets)
    config.option.loadgroup = True
    try:
        plan = make_plan(options, host or _until_the_end(config, open_host(options, None)))
        plugin: object = Runner(plan, durations, workerinput["cgcheck_number"], not host)
    except (BadInput, BrokenRun) as error:
        plugin = _Refusal(str(error))
    config.pluginmanager.register(plugin, "cgcheck-runner")


@dataclasses.dataclass(eq=False)
class _Refusal:
    """A failed collection is the one way for a worker to tell the user why it cannot start."""

    cause: str

    def pytest_generate_tests(self) -> None:
        pytest.fail(self.cause, pytrace=False)


def _runs_matrix(config: pytest.Config) -> bool:
    options = config.option
    if options.help or options.version or options.markers or options.showfixtures:
        return False
    paths = (config.invocation_params.dir / argument.split("::")[0] for argument in config.args)
    return any(_MATRIX.is_relative_to(path.resolve()) for path in paths)


def _gateways(config: pytest.Config) -> list[str]:
    return [] if config.option.collectonly else getattr(config.option, "tx", [])


def _runs_cases_here(config: pytest.Config) -> bool:
    """xdist lets -n overrule --tx."""
    gateways = _gateways(config)
    if not gateways or config.option.numprocesses is not None:
        return True
    return any(gateway.split("*")[-1] == "popen" for gateway in gateways)


def _is_dry(config: pytest.Config) -> bool:
    """It runs no case, and so leaves the results alone."""
    flags = "collectonly", "setupplan", "show_fixtures_per_test", "cacheshow"
    return any(getattr(config.option, flag, None) for flag in flags)


@contextlib.contextmanager
def _results_kept(config: pytest.Config) -> Iterator[None]:
    """From here on, the last run's results cannot be taken for this one's."""
    if _is_dry(config):
        yield
        return
    folder, earlier = results_folder(config), earlier_results(config)
    config.stash[_FOLDER] = _until_the_end(config, claimed(folder, inputs=earlier))
    mark_stale(folder)
    try:
        yield
    except (BadInput, BrokenRun) as error:
        mark_stale(folder, abridged(str(error).partition("\n")[0], 400))
        raise


def _until_the_end(config: pytest.Config, manager: contextlib.AbstractContextManager[_T]) -> _T:
    config.add_cleanup((stack := contextlib.ExitStack()).close)
    return stack.enter_context(manager)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Planning comes before pytest's session, which would have handled these."""
    try:
        yield
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    except (BrokenRun, OSError, MemoryError) as error:
        print(f"ERROR: {message_of(error) or 'out of memory'}", file=sys.stderr)
        raise SystemExit(int(Status.BROKEN)) from None
    except KeyboardInterrupt:
        raise SystemExit(pytest.ExitCode.INTERRUPTED) from None
