"""Checks the deployment as it is, and after a failure starts it again with other lines."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cgcheck.bugs.records import built_in_bugs
from cgcheck.checks.live import COMPILER
from cgcheck.core.deployment import Deployment, Gap, ServeLine
from cgcheck.core.errors import BadInput
from cgcheck.core.known import KnownBug
from cgcheck.core.live import LiveFacts
from cgcheck.core.secrets import hidden
from cgcheck.diagnose.line import Line
from cgcheck.diagnose.real.server import Server, on_standby
from cgcheck.diagnose.real.traffic import Amount
from cgcheck.diagnose.real.trial import Supervisor, Trial
from cgcheck.diagnose.real.verdict import describe_checks
from cgcheck.diagnose.remedies import Remedy, Running, describe, remedies
from cgcheck.diagnose.verdict import Attempt
from cgcheck.planning.gpus import Gpu
from cgcheck.planning.host import launch_vllm
from cgcheck.planning.machine import first_gpu
from cgcheck.process.group import ask

_OFFLINE = Gap("the defaults in which `LLM` differs from `vllm serve`, which ran your arguments")
_WITHOUT_HTTP = frozenset({"--headless", "--grpc"})
_BAD_FLAGS = 2
"""argparse's exit status."""


class RealDiagnosis:
    def __init__(
        self,
        line: Line[str],
        amount: Amount,
        patience: float,
        gpus: tuple[Gpu, ...],
        say: Callable[[str], None],
    ) -> None:
        self._line, self._amount, self._patience = line, amount, patience
        self._gpus, self._say = gpus, say
        self.trial, self.gaps = Trial(), [*line.gaps, *([_OFFLINE] if line.offline else [])]
        self._helpers, self._standby = contextlib.ExitStack(), contextlib.ExitStack()
        self._launcher: Path | None = None
        self._next: Server | None = None

    def close(self) -> None:
        with self._helpers:
            self._standby.close()

    def check(self) -> None:
        arguments = self._line.local_arguments({})
        if unreachable := _WITHOUT_HTTP.intersection(arguments):
            raise BadInput(f"--real cannot send requests to a server with {min(unreachable)}")
        self._say("starting the server")
        with self._serving({}) as server:
            supervisor = Supervisor(server, self.trial, self._patience, self._say)
            supervisor.run(self._amount, self._prepare_for_a_failure)
        if server.process.returncode == _BAD_FLAGS:
            self._given()  # vLLM's parser says what is wrong with them.

    def _given(self) -> dict[str, Any]:
        line = ServeLine(self._line.local_arguments({}))
        deployment: Deployment = ask(self._parser(), line, first_gpu(self._gpus))
        return hidden(deployment.given)

    def _prepare_for_a_failure(self, _: LiveFacts) -> str:
        """Imports vLLM for the next try beside the traffic, unless emulation needs the CPU."""
        if self._gpus:
            self._parser()
            self._next_server()
        return ""

    def _parser(self) -> Path:
        self._launcher = self._launcher or self._helpers.enter_context(launch_vllm(not self._gpus))
        return self._launcher

    def _next_server(self) -> Server:
        self._next = self._next or self._standby.enter_context(on_standby(not self._gpus))
        return self._next

    @contextlib.contextmanager
    def _serving(self, remedy: Remedy) -> Iterator[Server]:
        server, self._next = self._next_server(), None
        with self._standby.pop_all():
            server.start(self._line.local_arguments(remedy))
            yield server

    @property
    def bugs(self) -> list[KnownBug]:
        names = {bug.name for case in self.trial.failures for bug in case.bugs}
        return [bug for bug in built_in_bugs() if bug.name in names]

    def attempts(self) -> Iterator[Attempt]:
        """Ends with the first that passes. Each needs the GPUs to itself."""
        if not (facts := self.trial.facts):
            return
        self._next_server()  # Its import runs beside the parser's.
        findings = self.trial.findings
        # A rerun has the metadata that vLLM pads for a graph, so it never clears the graphs.
        compiler = any(finding.field == COMPILER for finding in findings)
        known = self._given(), _running(facts), findings, self.bugs
        for remedy in remedies(*known, "compiler" if compiler else "graphs"):
            self._say(f"trying {describe(remedy)}")
            yield (attempt := self._attempt(remedy, facts))
            if attempt.line:
                return

    def _attempt(self, remedy: Remedy, failed: LiveFacts) -> Attempt:
        trial, is_the_same = Trial(), functools.partial(_is_the_same, failed)
        with self._serving(remedy) as server:
            Supervisor(server, trial, self._patience, self._say).run(self._amount, is_the_same)
        if trial.findings:
            return Attempt(remedy, f"still {trial.findings[0].kind}", failed=True)
        if why := trial.why_no_verdict:
            return Attempt(remedy, why)
        result = f"no fault in {describe_checks(trial)}"
        return Attempt(remedy, result, self._line.with_changes(remedy))


def _running(facts: LiveFacts) -> Running:
    setup, others = facts.setup, facts.serving.other_backends
    others = tuple(name for name in others if name != facts.backend)
    cache = setup.options["kv_cache_dtype"]
    return Running(facts.graphs, setup.compiler, others, setup.dtype, cache, facts.drafts)


def _is_the_same(one: LiveFacts, other: LiveFacts) -> str:
    same = (one.backend, one.graphs, one.setup) == (other.backend, other.graphs, other.setup)
    return "vLLM would run the same" if same and one.choices == other.choices else ""
