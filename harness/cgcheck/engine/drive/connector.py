"""Drives a KV connector that keeps KV blocks in host memory, and notes what it loads."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cgcheck.core.errors import BrokenRun
from cgcheck.engine.hooks import table as hooks
from cgcheck.process.channel import Channel


class Connector:
    """It is off outside `serving`, since only vLLM's scheduler tells it what to transfer."""

    def __init__(self, scheduler: Any, runner: Any, channel: Channel) -> None:
        self._scheduler, self._worker, self._channel = scheduler, runner.kv_connector, channel
        self._serving = False
        self.loaded: set[int] = set()
        """The requests of this pass whose context it has loaded."""
        self._blocks: list[int] = []
        hooks.CONNECTOR_LOAD.before(self._note_load, on=scheduler.connector)
        hooks.CONNECTOR_RESULTS.before(
            lambda *_: torch.accelerator.synchronize(), on=self._worker.kv_connector
        )
        hooks.CONNECTOR_REPORT.around(self._of_all_ranks, on=self._worker.kv_connector)
        if hasattr(self._worker, hooks.CONNECTOR_POLLS.name):
            hooks.CONNECTOR_POLLS.replace(False, on=self._worker)
        hooks.DISABLE_CONNECTOR.around(
            lambda original, disabled: original(disabled or not self._serving), on=self._worker
        )
        self._worker.set_disabled(True)

    def empty(self) -> None:
        if not self._scheduler.reset_connector_cache():
            raise BrokenRun("the KV connector has kept the blocks of the last scenario")

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._serving, self.loaded, self._blocks = True, set(), []
        self._worker.set_disabled(False)
        yield
        self._serving = False
        self._worker.set_disabled(True)

    def take_loaded_blocks(self) -> list[int]:
        """The blocks that it has been told to load into since the last call."""
        blocks, self._blocks = self._blocks, []
        return blocks

    def _of_all_ranks(self, report: Callable[[], Any]) -> Any:
        """The reports travel as bytes, since the host that passes them on never imports vLLM."""
        gathered = self._channel.gather("the connector's report", pickle.dumps(report()))
        reports = list(filter(None, map(pickle.loads, gathered)))
        return functools.reduce(lambda a, b: a.aggregate(b), reports) if reports else None

    def _note_load(self, request: Any, blocks: Any, tokens: int) -> None:
        if tokens:
            self.loaded.add(int(request.request_id))
            self._blocks += [block for group in blocks.get_block_ids() for block in group]
