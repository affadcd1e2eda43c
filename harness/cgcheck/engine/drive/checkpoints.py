"""The weights that an engine can load, and how it sleeps, wakes and reloads between steps."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm.lora.request import LoRARequest

from cgcheck.core.step import Pause
from cgcheck.engine.drive.kv_scales import set_kv_scales
from cgcheck.engine.hooks import table as hooks

_SLEEP_LEVELS = {"sleep1": 1, "sleep2": 2}


class Checkpoints(NamedTuple):
    models: Sequence[Path]
    """The engine starts with the first, and each reload takes the other."""
    adapters: Sequence[Path] = ()

    def lora_request(self, adapter: int) -> Any:
        """Adapters count from 1."""
        if not adapter:
            return None
        return LoRARequest(f"adapter-{adapter}", adapter, str(self.adapters[adapter - 1]))


class Pauses:
    def __init__(self, core: Any, runner: Any, checkpoints: Checkpoints) -> None:
        self._core, self._runner = core, runner
        self._models, self._loaded = checkpoints.models, 0

    def go_through(self, pauses: Iterable[Pause]) -> None:
        for pause in pauses:
            if pause == "wake":
                self._core.wake_up()
            elif pause == "reload":
                self._load(1 - self._loaded)
            else:
                with hooks.FREE_MEMORY.returns((0, 0)):
                    self._core.sleep(_SLEEP_LEVELS[pause])

    def start_over(self) -> None:
        if self._loaded:
            self._load(0)

    @contextlib.contextmanager
    def holding(self, checkpoint: int) -> Iterator[None]:
        """Then it goes back to the weights that it had."""
        if (before := self._loaded) != checkpoint:
            self._load(checkpoint)
        yield
        if before != checkpoint:
            self._load(before)

    def _load(self, checkpoint: int) -> None:
        path = str(self._models[checkpoint])
        self._core.collective_rpc("reload_weights", kwargs={"weights_path": path})
        set_kv_scales(self._runner)  # The checkpoint has none, so vLLM has gone back to 1.
        self._core.reset_prefix_cache()
        self._loaded = checkpoint
