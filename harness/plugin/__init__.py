"""The pytest plugin. It does nothing unless the matrix is among the paths to be collected."""

import contextlib
import dataclasses
import itertools
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterator
from typing import Any

import msgspec
import pytest

from harness.arguments import attach_paths
from harness.errors import BadInput, BrokenRun
from harness.machine import engines_that_fit
from harness.matrix import running_engines
from harness.matrix_file import CASES
from harness.plugin.collector import Collector
from harness.plugin.options import Request, add_options, read_request, results_folder
from harness.plugin.plan import Plan, make_plan
from harness.plugin.runner import Runner
from harness.plugin.site import Site, open_site
from harness.report.content import BROKEN
from harness.report.summary import setting
from harness.report.text import counted

_MATRIX = CASES / "test_matrix.py"
_REQUEST = pytest.StashKey[Request]()
_PLAN = pytest.StashKey[Plan]()
_NUMBERS = pytest.StashKey[Iterator[int]]()
_Brief = tuple[Request, Site | None]


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Plans first, because the number of workers depends on the engines."""
    if getattr(config.option, "cgcheck_run", False):
        config.args = [str(_MATRIX), *getattr(config.option, "file_or_dir", [])]
    if _runs_matrix(config) and not hasattr(config, "workerinput"):
        _interrupt_on_sigterm(config)
        with _plain_errors():
            config.stash[_REQUEST] = request = read_request(config)
            if _runs_cases_here(config):
                config.stash[_PLAN] = _plan(config, request)
    return (yield)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    plan = config.stash.get(_PLAN, None)
    if not plan or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    workers = min(
        engines_that_fit(plan.site.gpus, plan.engine_bytes), len(running_engines(plan.cases))
    )
    return workers if workers > 1 else 0


def pytest_configure(config: pytest.Config) -> None:
    if "cgcheck" in (workerinput := getattr(config, "workerinput", {})):
        _configure_worker(config, workerinput)
    if _REQUEST not in config.stash:
        return
    plan = config.stash.get(_PLAN, None)
    if _gateways(config):
        config.option.dist = "loadgroup"
        config.option.loadscopereorder = False  # The workers put the slowest engines first.
        # Workers parse these again, when the results folder exists.
        arguments = attach_paths(config.invocation_params.args)
        config.invocation_params = dataclasses.replace(config.invocation_params, args=arguments)
    elif plan:
        config.pluginmanager.register(Runner(plan, worker=0), "cgcheck-runner")
    if not config.option.collectonly:
        collector = Collector(results_folder(config))
        if plan:
            collector.introduce(plan.blank, len(plan.cases))
        config.pluginmanager.register(collector, "cgcheck-collector")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """A worker behind a gateway looks at its own machine."""
    stash = node.config.stash
    if _REQUEST in stash:
        shares = node.gateway.spec.popen and not node.gateway.spec.via and _PLAN in stash
        brief: _Brief = (stash[_REQUEST], stash[_PLAN].site if shares else None)
        node.workerinput["cgcheck"] = msgspec.json.encode(brief).decode()
        node.workerinput["cgcheck_number"] = next(stash.setdefault(_NUMBERS, itertools.count()))


def pytest_report_header(config: pytest.Config) -> str | None:
    if not (plan := config.stash.get(_PLAN, None)):
        return None
    engines = counted(len(running_engines(plan.cases)), "engine")
    return f"cgcheck: {counted(len(plan.cases), 'case')} on {engines}; {setting(plan.blank)}"


def _configure_worker(config: pytest.Config, workerinput: dict[str, Any]) -> None:
    request, site = msgspec.json.decode(workerinput["cgcheck"], type=_Brief)
    config.option.loadgroup = True
    try:
        if site is None:
            site, launcher = open_site(request, notices=None)
            config.add_cleanup(launcher.close)
        plugin: object = Runner(make_plan(request, site), workerinput["cgcheck_number"])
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


def _plan(config: pytest.Config, request: Request) -> Plan:
    # pytest will redirect descriptor 2, and progress is meant for the terminal.
    notices = os.dup(2)
    try:
        site, launcher = open_site(request, notices)
    finally:
        os.close(notices)
    config.add_cleanup(launcher.close)
    return make_plan(request, site)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Planning comes before pytest's session, which would have handled these."""
    try:
        yield
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    except BrokenRun as error:
        print(f"ERROR: {error}", file=sys.stderr)
        raise SystemExit(BROKEN) from None
    except KeyboardInterrupt:
        raise SystemExit(pytest.ExitCode.INTERRUPTED) from None


def _interrupt_on_sigterm(config: pytest.Config) -> None:
    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        config.add_cleanup(lambda: _restore(previous))


def _restore(handler: Any) -> None:
    signal.signal(signal.SIGTERM, handler)
