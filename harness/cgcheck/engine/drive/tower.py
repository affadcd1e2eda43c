"""Follows the graphs of a vision tower, and leaves them out of eager passes."""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.models import ModelRegistry

from cgcheck.core.errors import BrokenRun
from cgcheck.core.spec import Setup
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.observe.recorder import Recorder


def drive_the_tower(setup: Setup, recorder: Recorder, is_eager: Callable[[], bool]) -> None:
    """Comes before the engine starts."""
    model = ModelRegistry.models[setup.model["architectures"][0]].load_model_cls()
    if hasattr(model, hooks.VIDEO_FRAMES.name):
        hooks.VIDEO_FRAMES.returns(1, on=model)

    @hooks.ENCODER.around
    def encode(original: Any, encoder: Any, items: list[Any]) -> Any:
        manager, current = encoder.cudagraph_manager, recorder.current
        if not (manager and manager.is_captured()):
            raise BrokenRun("vLLM has captured no graph of this model's vision tower")
        encoder.cudagraph_manager = None if is_eager() else manager
        try:
            rows = original(encoder, items)
        finally:
            encoder.cudagraph_manager = manager
        current.builds, current.replayed = current.builds + current.replayed, []
        return rows
