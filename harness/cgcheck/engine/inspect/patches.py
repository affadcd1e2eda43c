"""The patches of vLLM and PyTorch that audits and reruns need."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from cgcheck.engine.inspect.model_inputs import ModelInputs
from cgcheck.engine.observe.recorder import Recorder
from cgcheck.engine.patching import after, around


def before_forward(runner: Any, notify: Callable[[ModelInputs], None]) -> None:
    """The model's inputs are the last thing that a step prepares."""
    state, embedded = runner.model_state, []
    if runner.uses_inputs_embeds:
        after(state, "prepare_inputs_embeds", lambda rows, *_: embedded.append(rows))

    def prepared(own: dict[str, Any], batch: Any, *_: Any) -> None:
        notify(ModelInputs(runner, batch, embedded.pop() if embedded else None, own))

    after(state, "prepare_inputs", prepared)


@contextlib.contextmanager
def new_tensors_hold(value: float) -> Iterator[None]:
    """Uninitialised memory may hold anything. A dispatch mode would disturb compiled code."""

    def fill(original: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = original(*args, **kwargs)
        # A compiler that starts meanwhile makes tensors of its own types.
        if type(tensor) is torch.Tensor and tensor.is_floating_point():
            tensor.fill_(value)
        return tensor

    with torch.device("meta"):  # On first use, it notes for good which functions make tensors.
        torch.empty(0)
    makers = (torch, "empty"), (torch, "empty_like"), (torch, "empty_strided")
    with contextlib.ExitStack() as undo:
        for owner, name in (*makers, (torch.Tensor, "new_empty")):
            undo.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
            around(owner, name)(fill)
        yield


@contextlib.contextmanager
def beyond_the_recompile_limit(recorder: Recorder) -> Iterator[None]:
    """A server makes no eager repeats, so what they compile must not use up a backend's limit."""
    config: Any = torch._dynamo.config
    limit, earlier = config.recompile_limit, recorder.compilations
    config.recompile_limit = max(limit, config.accumulated_recompile_limit)
    try:
        yield
    finally:
        config.recompile_limit = limit + recorder.compilations - earlier
