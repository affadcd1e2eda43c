"""The patches of vLLM and PyTorch that audits and reruns need."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.hooks.hook import Hook
from cgcheck.engine.inspect.model_inputs import ModelInputs


def before_forward(runner: Any, notify: Callable[[ModelInputs], None]) -> None:
    state, embedded = runner.model_state, deque[Any](maxlen=1)
    if runner.uses_inputs_embeds:
        for hook in filter(Hook.exists, (hooks.PREPARE_EMBEDDINGS, hooks.DUMMY_EMBEDDINGS)):
            hook.after(lambda rows, *_: embedded.append(rows), on=state)

    def prepared(own: dict[str, Any], batch: Any, *_: Any) -> None:
        notify(ModelInputs(runner, batch, embedded.pop() if embedded else None, own))

    hooks.PREPARE_INPUTS.after(prepared, on=state)


def once_inputs_are_filled(runner: Any, notify: Callable[[ModelInputs], None]) -> None:
    """A later pipeline stage fills its inputs with what it has received at the last moment."""
    if runner.is_first_pp_rank:
        before_forward(runner, notify)
        return
    prepared = deque[ModelInputs](maxlen=1)
    before_forward(runner, prepared.append)
    hooks.PRE_FORWARD.after(lambda *_: notify(prepared.pop()), on=runner.kv_connector)


@contextlib.contextmanager
def new_tensors_hold(value: float) -> Iterator[None]:
    """Uninitialised memory may hold anything."""

    def fill(original: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = original(*args, **kwargs)
        # A compiler that starts meanwhile makes tensors of its own types.
        if type(tensor) is torch.Tensor and tensor.is_floating_point():
            tensor.fill_(value)
        return tensor

    with torch.device("meta"):  # On first use, it notes for good which functions make tensors.
        torch.empty(0)
    with contextlib.ExitStack() as undo:
        for maker in (hooks.EMPTY, hooks.EMPTY_LIKE, hooks.EMPTY_STRIDED, hooks.NEW_EMPTY):
            undo.enter_context(maker.around(fill))
        yield
