"""Runs a twin's engines side by side on given scenarios, and then on generated ones."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.core.evidence import Evidence
from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec, Mode
from cgcheck.planning.assignment import fits
from cgcheck.planning.cases import PlannedCase
from cgcheck.planning.matrix import ExploreLimits, MatrixEntry
from cgcheck.process.engine_slot import EngineSlot
from cgcheck.process.group import Cancelled
from cgcheck.results.run import Case, EngineRecord
from cgcheck.results.verdict import decide, engine_record
from cgcheck.scenarios.drawing.story import draw_script
from cgcheck.scenarios.scenario import Scenario

_SECONDS_AFTER_A_FAILURE = 5
"""The line has failed anyway, but other workers may be about to show another cause."""
_ATTEMPTS = 100
NewSlot = Callable[[Callable[[], bool], bool], contextlib.AbstractContextManager[EngineSlot]]
"""It is told what cancels its engine, and whether that must have the machine to itself."""


class Outcome(NamedTuple):
    planned: PlannedCase
    evidence: Evidence
    """Kept only if the case did not pass."""
    case: Case


class Exploring(NamedTuple):
    seconds: float
    seed: int
    most: ExploreLimits


class Trial:
    """One twin's cases. Workers call `work`, each with a part of one engine's scenarios."""

    def __init__(self, planned: int, ends_at_a_failure: bool) -> None:
        self.planned, self._ends_at_a_failure = planned, ends_at_a_failure
        self.outcomes: list[Outcome] = []
        self.engines: dict[str, EngineRecord] = {}
        self.logs: list[tuple[str, str]] = []
        self.slots: list[EngineSlot] = []
        self.waiting: list[EngineSpec] = []
        self.replays: list[tuple[Mode, ...]] = []
        """For each step, the kinds of graph that it has replayed."""
        self.cancelled = threading.Event()
        self._spoilt, self._end = False, math.inf

    def having(self, verdict: str) -> list[Outcome]:
        return [outcome for outcome in list(self.outcomes) if outcome.case.verdict == verdict]

    @property
    def passed(self) -> bool:
        return not self._spoilt and bool(self.having("pass"))

    @property
    def missed_its_graphs(self) -> bool:
        """Its engines have captured graphs, and no step has replayed one."""
        captured = any(engine.resolved_graphs != "NONE" for engine in self.engines.values())
        return captured and not any(self.replays)

    def work(
        self,
        new_slot: NewSlot,
        engine: EngineSpec,
        scenarios: Sequence[Scenario],
        exploring: Exploring | None,
    ) -> None:
        """An engine that finds the GPU full goes on once it has the machine to itself."""
        blocks = [engine.setup.prefix_block or 16]
        generated = self._generated(engine, blocks, exploring) if exploring else iter(())
        left = itertools.chain(scenarios, generated)
        with contextlib.suppress(Cancelled):
            with new_slot(self._is_over, False) as slot:
                crowded_out = self._play(slot, engine, left, blocks, alone=False)
            if crowded_out:
                self.waiting.append(engine)
                with new_slot(self._is_over, True) as slot:
                    self.waiting.remove(engine)
                    left = itertools.chain([crowded_out], left)
                    self._play(slot, engine, left, blocks, alone=True)

    def _play(
        self,
        slot: EngineSlot,
        engine: EngineSpec,
        scenarios: Iterator[Scenario],
        blocks: list[int],
        alone: bool,
    ) -> Scenario | None:
        """Gives the scenario for which other engines may have left too little memory."""
        self.slots.append(slot)
        while not self._is_over() and (scenario := next(scenarios, None)):
            if _splits_a_block(engine, scenario, blocks):
                self.planned -= 1
                continue
            evidence = slot.run(engine, scenario)
            self.logs.append((engine.id, slot.new_log_text()))
            if evidence.failure and evidence.failure.out_of_memory and not alone:
                return scenario
            self._keep(PlannedCase(engine, scenario, None), evidence)
            if not evidence.facts:
                break
            blocks[:] = evidence.facts.block_sizes or blocks
        return None

    def _is_over(self) -> bool:
        return self.cancelled.is_set() or time.monotonic() > self._end

    def _keep(self, planned: PlannedCase, evidence: Evidence) -> None:
        case = decide(planned, evidence)
        if last := evidence.last_step:  # A deployment runs each batch in the mode that it has.
            case = replace(case, mode=last.dispatched)
            if case.verdict == "unsupported" and not evidence.failure:
                case = replace(case, verdict="pass", reason="")
        if case.verdict == "unsupported":
            case = replace(case, verdict="error")
        if record := engine_record(planned.engine.id, evidence):
            self.engines.setdefault(record.id, replace(record, stable=(), moving=()))
        self.replays += [step.replayed for step in evidence.steps]
        passes = case.verdict == "pass"
        self.outcomes.append(Outcome(planned, Evidence() if passes else evidence, case))
        self._spoilt |= not passes
        if self._ends_at_a_failure and not passes:
            self.cancelled.set()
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
