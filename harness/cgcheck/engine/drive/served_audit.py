"""Audits and reruns the steps of vLLM's own scheduler.

Both wait for the GPU, which would hide a race between steps in flight. So they get a second pass
through the scenario, in which the scheduler forms the same batches.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import StepEvidence
from cgcheck.core.step import Query
from cgcheck.engine.drive.driven_engine import DrivenEngine
from cgcheck.engine.drive.exact_steps import finish_inspection
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect.inspector import Inspector
from cgcheck.scenarios.schedule import ScheduledStep


class ServedAudit:
    def __init__(
        self, engine: DrivenEngine, inspector: Inspector, by_turn: Mapping[int, StepEvidence]
    ) -> None:
        """`by_turn` has the step that the first pass launched in each turn of the engine's loop."""
        self._engine, self._inspector = engine, inspector
        self._steps = {n: ScheduledStep(s.id, s.step, {}, ()) for n, s in by_turn.items()}
        self._due: ScheduledStep | None = None

    @contextlib.contextmanager
    def following(self, seed: int) -> Iterator[None]:
        self._inspector.begin(seed)
        with hooks.EXECUTE_MODEL.around(self._execute, on=self._engine.runner):
            yield

    def begin_turn(self, turn: int) -> None:
        self._due = self._steps.get(turn)

    def end_turn(self, drafted: Sequence[Query]) -> None:
        """`drafted` are the tokens whose rows the drafter has used."""
        if self._due:
            self._engine.enter(self._due.id, self._due.step)
            finish_inspection(self._engine, self._inspector, self._due.id, drafted)

    def _execute(self, original: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        """An idle data-parallel rank takes part with its dummy run."""
        due, idle = self._due, kwargs.get("dummy_run")
        if not output.num_scheduled_tokens or (idle and not due):
            return original(output, *args, **kwargs)
        counts = {str(query.request): query.count for query in due.step.queries} if due else {}
        if not due or counts != ({} if idle else output.num_scheduled_tokens):
            raise BrokenRun("the audit was given other batches")
        scheduled = SchedulerOutput.make_empty() if idle else output
        connector = self._engine.connector
        loaded = connector.take_loaded_blocks() if connector else ()
        self._inspector.before_step(due, scheduled, self._blocks(), True, self._hits(due), loaded)
        result = original(output, *args, **kwargs)
        torch.accelerator.synchronize()  # A connector must not store what the reruns have poisoned.
        self._inspector.after_forward()
        return result

    def _blocks(self) -> dict[int, Any]:
        scheduler = self._engine.core.scheduler
        names = (request.request_id for request in scheduler.running)
        return {int(name): scheduler.kv_cache_manager.get_block_ids(name) for name in names}

    def _hits(self, due: ScheduledStep) -> dict[int, int]:
        """DeepSeek V4.1 computes a hit's last window again, and writes only its window's KV."""
        scheduler, hits = self._engine.core.scheduler, {}
        for query in due.step.queries:
            if start := getattr(scheduler.requests[str(query.request)], "replay_start", 0):
                hits[query.request] = start + scheduler.prefix_replay_tokens
        return hits
