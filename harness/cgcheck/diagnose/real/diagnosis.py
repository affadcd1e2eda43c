"""Checks the deployment as it is, and after a failure starts it again with other lines."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from cgcheck.bugs.records import built_in_bugs
from cgcheck.checks.live import COMPILER
from cgcheck.core.deployment import Deployment, Gap, ServeLine
from cgcheck.core.errors import BadInput
from cgcheck.core.known import KnownBug
from cgcheck.core.live import LiveFacts
from cgcheck.core.secrets import hidden
from cgcheck.diagnose.line import Line
from cgcheck.diagnose.real.server import serving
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

    def check(self) -> None:
        arguments = self._line.local_arguments({})
        if unreachable := _WITHOUT_HTTP.intersection(arguments):
            raise BadInput(f"--real cannot send requests to a server with {min(unreachable)}")
        self._say("starting the server")
        with serving(arguments, emulated=not self._gpus) as server:
            Supervisor(server, self.trial, self._patience, self._say).run(
                self._amount, lambda _: ""
            )
        if server.process.returncode == _BAD_FLAGS:
            self._given()  # vLLM's parser says what is wrong with them.

    def _given(self) -> dict[str, Any]:
        with launch_vllm(not self._gpus) as launcher:
            line = ServeLine(self._line.local_arguments({}))
            deployment: Deployment = ask(launcher, line, first_gpu(self._gpus))
        return hidden(deployment.given)

    @property
    def bugs(self) -> list[KnownBug]:
        names = {bug.name for case in self.trial.failures for bug in case.bugs}
        return [bug for bug in built_in_bugs() if bug.name in names]

    def attempts(self) -> Iterator[Attempt]:
        """Ends with the first that passes. Each needs the GPUs to itself."""
        if not (facts := self.trial.facts):
            return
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
        with serving(self._line.local_arguments(remedy), emulated=not self._gpus) as server:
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
