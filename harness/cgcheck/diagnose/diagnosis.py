"""One diagnosis: reads the line, checks its twin, and after a failure tries other lines."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.bugs.excuses import KnownBugs
from cgcheck.bugs.installed import InstalledVllm
from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.deployment import Deployment, Gap, ServeLine
from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.known import KnownBug
from cgcheck.core.secrets import hidden
from cgcheck.core.text import counted
from cgcheck.diagnose.arguments import sort_arguments
from cgcheck.diagnose.chunks import chunks_of
from cgcheck.diagnose.connector import flags_of
from cgcheck.diagnose.line import Line
from cgcheck.diagnose.models import shrink_models, with_its_verifier
from cgcheck.diagnose.remedies import Remedy, describe, remedies
from cgcheck.diagnose.scenarios import fitting, of_the_gate, without_drafts
from cgcheck.diagnose.trial import Assigned, Exploring, Trial
from cgcheck.diagnose.twin import Twin, make_twin
from cgcheck.diagnose.verdict import Attempt, describe_twin, graphs_replayed, lacking_flags
from cgcheck.planning.gpus import Gpu
from cgcheck.planning.machine import engines_that_fit, first_gpu
from cgcheck.planning.matrix import read_matrix
from cgcheck.planning.user_matrix import engine_bytes
from cgcheck.process.group import ask
from cgcheck.process.resources import GIB
from cgcheck.scenarios.kinds import why_not_of_its_kind
from cgcheck.scenarios.scenario import Scenario
from cgcheck.session.machine import Machine
from cgcheck.session.workers import Workers

_WORKSPACE_BYTES = 4 * GIB
"""vLLM sizes its workspaces for the limits, and a twin has a server's."""


class Request(NamedTuple):
    line: Line[str]
    scenarios: tuple[Scenario, ...]
    """The user's, in place of the gate's."""
    seconds: float
    seed: int
    workers: int | None
    hang_timeout: float


class Diagnosis:
    def __init__(
        self, request: Request, launcher: Path, gpus: tuple[Gpu, ...], say: Callable[[str], None]
    ) -> None:
        self._request, self._say, self._matrix = request, say, read_matrix(emulated=not gpus)
        self._ask = functools.partial(ask, launcher, gpu=first_gpu(gpus))
        self._deployment = self._read({})
        say(f"shrinking {self._deployment.model}")
        speculation = sort_arguments(self._deployment, os.environ).speculation
        self.models = shrink_models(self._deployment, speculation, self._ask)
        self._lost_drafter: Gap | None = None
        self.twin = self._twin_of(self._deployment)
        self.trial = Trial()
        self.bugs: list[list[KnownBug]] = []
        """For each failure that has been looked up, the known bugs that account for all of it."""
        setups = [engine.setup for engine in self.twin.engines]
        size = engine_bytes(setups, self.models.shrunk) + _WORKSPACE_BYTES
        fit = engines_that_fit(gpus, size, [setup.ranks.count for setup in setups])
        count = fit if any(gpu.exclusive for gpu in gpus) else request.workers or fit
        self.workers = Workers(Machine(launcher, gpus, request.hang_timeout, size), count)
        self._shares_a_gpu = 0 < len(gpus) < self.models.ranks.count

    @property
    def gaps(self) -> list[Gap]:
        gaps = [*self._request.line.gaps, *self.twin.gaps, *filter(None, [self._lost_drafter])]
        kept, own = self.twin.engines[0].setup.limits, self.twin.resolved.limits
        if kept.max_model_len < own.max_model_len:
            gaps.append(Gap(f"contexts above {kept.max_model_len:,} tokens"))
        widths = (len(s.queries) for o in self.trial.outcomes for s in o.planned.scenario.steps)
        widest = 0 if self.trial.having("fail") else max(widths, default=0)
        if 0 < widest < own.max_num_seqs:
            gaps.append(Gap(f"batches of more than {counted(widest, 'request')}"))
        has_connector = any(engine.setup.has_connector for engine in self.twin.engines)
        if has_connector and self.trial.passed and not self.trial.loaded:
            flags = flags_of(self._deployment.given)
            gaps.append(Gap(f"{flags}, as the connector loaded no block in any scenario", flags))
        if self._shares_a_gpu:
            gaps.append(Gap("custom all-reduce and links between GPUs"))
        return gaps

    def check(self) -> None:
        request = self._request
        self._say(f"twin: {describe_twin(self.twin)}")
        assigned = self._assigned(self.twin)
        if unfit := [s for s in request.scenarios if not any(s in own for _, own in assigned)]:
            limits = (setup := self.twin.engines[0].setup).limits
            if why := why_not_of_its_kind(unfit[0], setup):
                raise BadInput(f"the scenario {unfit[0].name!r} does not fit the twin: {why}")
            raise BadInput(
                f"the scenario {unfit[0].name!r} does not fit the twin, which has "
                f"{counted(self.twin.resolved.drafts, 'draft')} and takes {limits.max_num_seqs} "
                f"requests, {limits.max_num_batched_tokens} tokens a step and contexts of "
                f"{limits.max_model_len}"
            )
        exploring = Exploring(request.seconds, request.seed, self._matrix.explore)
        self.trial = self._trial_of(self.twin).start(
            self.workers, assigned, request.workers or 1, exploring
        )
        self._await(self.trial, "")
        unstarted = [each for each in self.trial.having("error") if not each.evidence.facts]
        # That cgcheck cannot build a drafter is no reason to leave its target unchecked.
        if cause := next((e.case.reason for e in unstarted if e.planned.engine.setup.drafter), ""):
            lost = f"the drafter, whose twin does not start ({cause[:160]})"
            self._lost_drafter = Gap(lost, "--speculative-config")
            self.twin = self._twin_of(self._deployment)
            self.check()

    def name_bugs(self) -> None:
        """Finds the known bugs that account for each failure, by their patches where they can."""
        records, resolved = {bug.name: bug for bug in built_in_bugs()}, self.twin.resolved
        known = KnownBugs(records.values(), InstalledVllm(resolved.environment, resolved.package))
        failures = sorted(self.trial.having("fail"), key=lambda each: each.planned.engine.id)
        self._say("holding the failures against known bugs")
        with self.workers.session() as session:
            for excuse in (session.excuse(failure, known) for failure in failures):
                self.bugs.append([] if excuse.left else [records[b.name] for b in excuse.bugs])

    def attempts(self) -> Iterator[Attempt]:
        """Ends with the first that passes. As many as fit run side by side."""
        failures = self.trial.having("fail")
        bugs = list({bug.name: bug for each in self.bugs for bug in each}.values())
        faults = [f for each in failures for f in each.case.findings if not f.hazard]
        failing = list(
            {each.planned.scenario.slug: each.planned.scenario for each in failures}.values()
        )
        left = iter(remedies(self._deployment.given, self.twin.resolved, faults, bugs))
        at_once = max(1, self.workers.count // len(self.twin.engines))
        # A known workaround is likely to pass, and others beside it would only slow it down.
        sizes = itertools.chain(
            [1] if any(bug.workaround for bug in bugs) else [], itertools.repeat(at_once)
        )
        while wave := list(itertools.islice(left, next(sizes))):
            self._say(f"trying {'; '.join(map(describe, wave))}")
            room = (self._request.workers or 1) // len(wave)
            with ThreadPoolExecutor(len(wave)) as pool:
                twins = list(pool.map(self._remedied, wave))
            started = {
                number: self._trial_of(twin, True).start(
                    self.workers, self._assigned(twin, failing), room
                )
                for number, twin in enumerate(twins)
                if isinstance(twin, Twin)
            }
            for number, remedy in enumerate(wave):
                if number not in started:
                    yield Attempt(remedy, str(twins[number]))
                    continue
                self._await(trial := started[number], f"with {describe(remedy)}: ")
                if trial.passed:
                    cases = counted(len(trial.outcomes), "case")
                    result = f"all {cases} pass, and the twin {graphs_replayed(trial)}"
                    yield Attempt(remedy, result, self._request.line.with_changes(remedy))
                    return
                yield Attempt(remedy, _what_went_wrong(trial))

    def _remedied(self, remedy: Remedy) -> Twin | str:
        """vLLM reads the changed line anew, so what is printed is what was checked."""
        try:
            twin = self._twin_of(self._read(remedy))
        except (BadInput, BrokenRun) as error:
            return str(error).partition("\n")[0][:200].rstrip(".")
        if twin.engines == self.twin.engines:
            return "vLLM would run the same"
        # Without torch.compile, PIECEWISE is no graphs in disguise, and cheaper changes may pass.
        mode = remedy.get("compilation_config", {}).get("cudagraph_mode", "NONE")
        if twin.resolved.graphs == "NONE" != mode:
            return "vLLM would capture no graph at all"
        lost = [flag for flag in lacking_flags(twin.gaps) if flag not in lacking_flags(self.gaps)]
        return f"the twin would lack {', '.join(lost)}" if lost else twin

    def _read(self, remedy: Remedy) -> Deployment:
        """vLLM also reads the file of `--config`, so more secrets may enter here."""
        line = self._request.line
        deployment: Deployment = self._ask(ServeLine(line.local_arguments(remedy)))
        model, given = hidden(deployment.model), hidden(deployment.given)
        deployment = replace(deployment, model=model, given=given, offline=line.offline)
        return with_its_verifier(deployment, self._ask)

    def _twin_of(self, deployment: Deployment) -> Twin:
        most = self._matrix.diagnose
        return make_twin(
            deployment, self.models, os.environ, most, self._ask, not self._lost_drafter
        )

    def _trial_of(self, twin: Twin, ends_at_a_failure: bool = False) -> Trial:
        chunks = chunks_of(twin.resolved, self.models.shrunk, self._request.scenarios)
        return Trial(ends_at_a_failure, chunks)

    def _assigned(self, twin: Twin, first: Sequence[Scenario] = ()) -> Assigned:
        own = self._request.scenarios
        if self.twin.resolved.drafts and not twin.resolved.drafts:
            own, first = tuple(map(without_drafts, own)), list(map(without_drafts, first))
        return [
            (engine, fitting(engine, [*first, *(own or of_the_gate(self._matrix, engine.setup))]))
            for engine in twin.engines
        ]

    def _await(self, trial: Trial, prefix: str) -> None:
        self.workers.wait(trial.futures, lambda: self._say(prefix + _progress(trial, self.workers)))


def _progress(trial: Trial, workers: Workers) -> str:
    done, waiting = len(trial.outcomes), len(workers.waiting_for_memory)
    starting = Counter(session.starting for session in list(workers.sessions))
    parts = [f"{min(done, trial.planned)} of {counted(trial.planned, 'case')}"]
    parts += [f"{done - trial.planned} explored"] if done > trial.planned else []
    parts += [f"{len(trial.having('fail'))} failed"] if trial.having("fail") else []
    parts += [f"{waiting} waiting for memory"] if waiting else []
    parts += [f"{n} starting ({doing[:40]})" for doing, n in starting.items() if doing]
    return ", ".join(parts)


def _what_went_wrong(trial: Trial) -> str:
    for outcome in trial.having("fail")[:1]:
        return f"still {outcome.case.findings[0].kind}"
    reasons = (outcome.case.reason[:160].rstrip(".") for outcome in trial.having("error"))
    return f"it could not run ({next(reasons, 'no scenario fits')})"
