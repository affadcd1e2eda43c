"""Runs a twin's engines side by side on given scenarios, and then on generated ones."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.core.evidence import Evidence
from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec, Mode
from cgcheck.diagnose.chunks import Chunks
from cgcheck.planning.assignment import fits
from cgcheck.planning.matrix import ExploreLimits, MatrixEntry
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.results.engine_records import engine_record
from cgcheck.results.run import EngineRecord
from cgcheck.scenarios.drawing.random_script import draw_script
from cgcheck.scenarios.scenario import Scenario
from cgcheck.session.dealing import parts_of
from cgcheck.session.session import Played
from cgcheck.session.workers import Workers

_SECONDS_AFTER_A_FAILURE = 5
"""The line has failed anyway, but other workers may be about to show another cause."""
_ATTEMPTS = 100
Assigned = Sequence[tuple[EngineSpec, Sequence[Scenario]]]


class Exploring(NamedTuple):
    seconds: float
    seed: int
    most: ExploreLimits


class Trial:
    """One twin's cases, and what they have shown so far."""

    def __init__(self, ends_at_a_failure: bool = False, chunks: Chunks | None = None) -> None:
        self._chunks = chunks
        self.unreachable: list[str] = []
        """The failing scenarios that were replaced by ones in whole blocks."""
        self.planned, self._ends_at_a_failure = 0, ends_at_a_failure
        self.futures: list[Future[None]] = []
        self.outcomes: list[Played] = []
        """Only those that did not pass keep their evidence."""
        self.engines: dict[str, EngineRecord] = {}
        self.replays: list[tuple[Mode, ...]] = []
        """For each step, the kinds of graph that it has replayed."""
        self.loaded = False
        """A KV connector has loaded a request's context."""
        self._end = math.inf
        self._blocks: dict[str, list[int]] = {}
        """By engine, the sizes of its cache blocks. Until it has started, they are a guess."""

    def having(self, verdict: str) -> list[Played]:
        return [outcome for outcome in list(self.outcomes) if outcome.case.verdict == verdict]

    @property
    def passed(self) -> bool:
        return 0 < len(self.having("pass")) == len(self.outcomes)

    @property
    def missed_its_graphs(self) -> bool:
        """Its engines have captured graphs, and no step has replayed one."""
        captured = any(engine.resolved_graphs != "NONE" for engine in self.engines.values())
        return captured and not any(self.replays)

    def start(
        self, workers: Workers, assigned: Assigned, room: int, exploring: Exploring | None = None
    ) -> "Trial":
        """With `room` for more workers than it has engines, several share an engine's scenarios.

        Ranks that share a GPU would gain nothing from that.
        """
        single = {e.id: len(own) for e, own in assigned if own and e.setup.ranks.count == 1}
        parts = parts_of(single, {}, room - len(assigned) + len(single))
        self.planned = sum(len(own) for _, own in assigned)
        for engine, own in assigned:
            for first in range(count := parts[engine.id] or bool(own)):
                seeded = exploring and exploring._replace(seed=exploring.seed + len(self.futures))
                again: list[PlannedCase] = []
                cases = self._cases(engine, own[first::count], seeded, again)
                keep = functools.partial(self._keep, again)
                play = functools.partial(workers.play, cases, keep, self._is_over)
                self.futures.append(workers.submit(play))
        return self

    def _cases(
        self,
        engine: EngineSpec,
        scenarios: Sequence[Scenario],
        exploring: Exploring | None,
        again: list[PlannedCase],
    ) -> Iterator[PlannedCase]:
        """`_keep` may put a case into `again`, in place of the one that it was given."""
        blocks = self._blocks.setdefault(engine.id, [engine.setup.prefix_block or 16])
        generated = self._generated(engine, blocks, exploring) if exploring else iter(())
        for scenario in itertools.chain(scenarios, generated):
            if self._is_over():
                return
            if _splits_a_block(engine, scenario, blocks):
                self.planned -= 1
            else:
                yield PlannedCase(engine, scenario, None)
            if again:
                yield again.pop()

    def _is_over(self) -> bool:
        return time.monotonic() > self._end

    def _keep(self, again: list[PlannedCase], played: Played) -> None:
        planned, evidence, case, log, _ = played
        if self._chunks and (reachable := self._chunks.in_its_place(played)):
            self.unreachable.append(planned.scenario.name)
            again.append(PlannedCase(planned.engine, reachable, None))
            return
        if evidence.facts and evidence.facts.block_sizes:
            self._blocks[planned.engine.id][:] = evidence.facts.block_sizes
        if last := evidence.last_step:  # A deployment runs each batch in the mode that it has.
            case = replace(case, mode=last.dispatched)
            if case.verdict == "unsupported" and not evidence.failure:
                case = replace(case, verdict="pass", reason="")
        if case.verdict == "unsupported":
            case = replace(case, verdict="error")
        if record := engine_record(planned.engine.id, evidence):
            self.engines.setdefault(record.id, replace(record, stable=(), moving=()))
        self.replays += [step.replayed for step in evidence.steps]
        self.loaded = self.loaded or any(step.loaded for step in evidence.steps)
        passes = case.verdict == "pass"
        self.outcomes.append(Played(planned, Evidence() if passes else evidence, case, log))
        if self._ends_at_a_failure and not passes:
            self._end = -math.inf
        elif case.verdict == "fail":
            self._end = min(self._end, time.monotonic() + _SECONDS_AFTER_A_FAILURE)

    def _generated(
        self, engine: EngineSpec, blocks: Sequence[int], exploring: Exploring
    ) -> Iterator[Scenario]:
        """Its time begins with its first scenario, and a failure anywhere ends it."""
        rng, deadline = Random(exploring.seed), time.monotonic() + exploring.seconds
        own, most = engine.setup.limits, exploring.most
        names = ("max_num_seqs", "max_num_batched_tokens", "max_model_len", "cache_tokens")
        limits = own.changed_by(Limits(*(min(getattr(own, n), getattr(most, n)) for n in names)))
        setup, entry = replace(engine.setup, limits=limits), MatrixEntry(engine.setup, ())
        for number in itertools.count(1):
            steps = (rng.randint(1, most.steps_a_scenario) for _ in range(_ATTEMPTS))
            drawn = (draw_script(rng, setup, blocks, count).scenario() for count in steps)
            scenario = next((each for each in drawn if each and fits([entry], each)), None)
            if not scenario or time.monotonic() > deadline or self.having("fail"):
                return
            yield replace(scenario, name=f"explored {exploring.seed} {number}")


def _splits_a_block(engine: EngineSpec, scenario: Scenario, blocks: Sequence[int]) -> bool:
    """vLLM may give some layers larger blocks than the line says, and shares only whole ones."""
    exact = not (engine.setup.vllm_scheduler or scenario.file)
    return exact and any(share.tokens % block for share in scenario.shares for block in blocks)
