"""What cgcheck changes in Transformers and vLLM before any model is built."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.models.registry import _ModelInfo

from cgcheck.engine.hooks import table as hooks


def ignore_kernel_packages() -> None:
    """Keeps the reference on Transformers' own plain code."""
    if hooks.KERNEL_PACKAGES.exists():

        @hooks.KERNEL_PACKAGES.around
        def choose(original: Any, function: str, *package: Any, **options: Any) -> Any:
            return original(function, "no kernel package")


def inspect_models_here() -> None:
    """vLLM fears that their imports start CUDA, which does no harm after the last fork."""
    if hooks.INSPECT_MODEL.exists():
        hooks.INSPECT_MODEL.replace(lambda lazy: _ModelInfo.from_model_cls(lazy.load_model_cls()))


def let_absent_encoders_read_constants() -> None:
    @hooks.ABSENT_ENCODERS.around
    @contextlib.contextmanager
    def build(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with original(*args, **kwargs):
            # Told to leave out only some classes, vLLM builds the rest of the model here too.
            absent = torch.get_default_device().type == "meta"
            with _ConstantsOnTheHost() if absent else contextlib.nullcontext():
                yield


class _ConstantsOnTheHost(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_a_number = function is torch.tensor and args and isinstance(args[0], int | float)
        return function(*args, **({"device": "cpu"} if is_a_number else {}) | (kwargs or {}))


@functools.cache
def do_without_a_processor() -> None:
    """Images are not among the media that it names, since their positions would need one too."""
    hooks.MEDIA_LIMITS.around(lambda *_: {"video": None})
