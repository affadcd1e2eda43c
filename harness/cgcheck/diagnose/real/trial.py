"""One start of the deployment: waits for it, sends traffic, and gathers what its workers saw."""

import asyncio
import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Callable

import aiohttp

from cgcheck.core.finding import Finding
from cgcheck.core.live import GRAPH_IN_DOUBT, LiveFacts
from cgcheck.core.text import abridged, counted
from cgcheck.diagnose.real.client import Client, Refused, connected
from cgcheck.diagnose.real.server import Server
from cgcheck.diagnose.real.traffic import Amount, Traffic
from cgcheck.process.compiling import PROGRAMS
from cgcheck.results.run import Case, Run
from cgcheck.scenarios.file import read_scenarios
from cgcheck.scenarios.scenario import Scenario
from cgcheck.session.live.files import joined
from cgcheck.session.live.progress import Report, read_death, read_pulse, read_reports
from cgcheck.session.live.worker import FIRST_FINDING

_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_NOTES = 0.25, 10
_SECONDS_AFTER_A_FINDING, _SECONDS_TO_SAVE = 2, 1
"""The line has failed anyway, but the next steps may show the cause or the effect."""
_UNWATCHED = "none of its workers has loaded cgcheck's plugin"


@dataclasses.dataclass
class Trial:
    run: Run | None = None
    reports: list[Report] = dataclasses.field(default_factory=list)
    traffic: Traffic | None = None
    problem: str = ""
    """Why the traffic did not come to its end, unless a finding is the reason."""
    death: Finding | None = None
    """A hang or a fatal signal, which no worker can report itself."""
    log: str = ""
    failing: Scenario | None = None
    """The steps that led to the first finding, or else the last ones."""

    @property
    def facts(self) -> LiveFacts | None:
        return self.reports[0].facts if self.reports else None

    @property
    def failures(self) -> list[Case]:
        return [case for case in (self.run.cases if self.run else ()) if case.findings]

    @property
    def findings(self) -> list[Finding]:
        told = [finding for case in self.failures for finding in case.findings]
        return told or list(filter(None, [self.death]))

    @property
    def compared(self) -> Counter[str]:
        return sum((report.compared for report in self.reports), Counter())

    @property
    def why_no_verdict(self) -> str:
        """Of one without findings."""
        if problem := (self.run.incomplete if self.run else "") or self.problem:
            return problem
        if any(report.skipped[GRAPH_IN_DOUBT] for report in self.reports):
            return GRAPH_IN_DOUBT
        cases = self.run.cases if self.run else []
        for mode in {case.mode for case in cases} - {"eager"}:
            if not any(case.reruns for case in cases if case.mode == mode):
                return f"no {mode.upper()} step could be rerun"
        if self.facts and self.facts.graphs != "NONE" and all(c.mode == "eager" for c in cases):
            return "the traffic has reached none of its graphs"
        return "" if self.compared["solo"] else "no request could be compared with itself alone"


class Supervisor:
    def __init__(
        self, server: Server, trial: Trial, patience: float, say: Callable[[str], None]
    ) -> None:
        """Fills `trial` in, so that an interruption loses nothing."""
        self._server, self._trial, self._patience, self._say = server, trial, patience, say
        self._noted = time.monotonic()

    def run(self, amount: Amount, is_pointless: Callable[[LiveFacts], str]) -> None:
        try:
            asyncio.run(self._run(amount, is_pointless))
        finally:
            self._read()
            self._trial.log = self._server.log
            files = sorted(self._server.folder.glob("steps*.toml")) if self._trial.findings else []
            scenarios = (scenario for file in files for scenario in read_scenarios(file))
            self._trial.failing = min(
                scenarios, key=lambda s: s.name != FIRST_FINDING, default=None
            )

    async def _run(self, amount: Amount, is_pointless: Callable[[LiveFacts], str]) -> None:
        trial = self._trial
        async with connected(self._server) as client:
            trial.problem = await self._start(client)
            if trial.problem or trial.findings or (trial.run and trial.run.incomplete):
                return
            if not (facts := trial.facts) or (why := is_pointless(facts)):
                trial.problem = why if facts else _UNWATCHED
                return
            workers = {own: each.facts for own, each in read_reports(self._server.folder).items()}
            trial.traffic = Traffic(client, workers, amount)
            sending = asyncio.create_task(trial.traffic.send())
            try:
                await self._follow(client, sending, trial.traffic)
            finally:
                sending.cancel()
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    await sending
            await asyncio.sleep(_SECONDS_TO_SAVE)

    async def _start(self, client: Client) -> str:
        """Loading may take any time. Gives why the server does not start."""
        while not await client.is_ready():
            self._read()
            if self._trial.findings:
                return ""
            if (status := self._server.process.poll()) is not None:
                self._trial.death = read_death(self._server.folder, "as the server starts")
                return f"the server ended with status {status} before it was ready"
            self._note(f"starting: {abridged(self._server.latest_line, 140) or 'importing vLLM'}")
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        self._read()
        return ""

    async def _follow(self, client: Client, sending: asyncio.Task[None], traffic: Traffic) -> None:
        workers, trial = list(read_reports(self._server.folder)), self._trial
        steps, stepped = 0, time.monotonic()
        while not (await asyncio.wait([sending], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
            self._read()
            if trial.findings or (trial.run and trial.run.incomplete):
                await asyncio.wait([sending], timeout=_SECONDS_AFTER_A_FINDING)
                return
            now = max(read_pulse(worker).number for worker in workers)
            if now != steps or set(PROGRAMS) & set(self._server.children()):
                steps, stepped = now, time.monotonic()
            elif time.monotonic() - stepped > self._patience:
                message, step = f"no step for {self._patience:g} s.", f"after step {steps}"
                trial.death = read_death(self._server.folder, step) or Finding(
                    "hang", message, step
                )
                return
            self._note(f"{counted(steps, 'step')} checked; {traffic.doing}")
        if error := _first(sending.exception()):
            await self._explain(client, error, steps)

    async def _explain(self, client: Client, error: BaseException, steps: int) -> None:
        """A server that has lost its engine answers with errors for a moment, and then ends."""
        if not isinstance(error, Refused | aiohttp.ClientError):
            raise error
        self._trial.problem = f"a request has failed: {error}"
        await asyncio.sleep(_SECONDS_AFTER_A_FINDING)
        self._read()
        if not await client.is_ready():
            self._trial.death = read_death(self._server.folder, f"after step {steps}")
            self._trial.problem = f"the server has died after {counted(steps, 'step')}"

    def _read(self) -> None:
        self._trial.run = joined(self._server.folder)
        self._trial.reports = list(read_reports(self._server.folder).values())

    def _note(self, text: str) -> None:
        if time.monotonic() - self._noted >= _SECONDS_BETWEEN_NOTES:
            self._noted = time.monotonic()
            self._say(text)


def _first(error: BaseException | None) -> BaseException | None:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
