"""What cgcheck changes in Transformers and vLLM before any model is built."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import integrations
from vllm.model_executor.models import utils

from cgcheck.engine.patching import around

_CHOOSER = "use_kernel_func_from_hub_with_fallback"


def ignore_kernel_packages() -> None:
    """On a GPU, Transformers prefers fla, mamba_ssm and causal_conv1d wherever they are installed.

    vLLM's kernels descend from theirs, so a reference that ran them would share their faults.
    """
    if hasattr(integrations, _CHOOSER):

        @around(integrations, _CHOOSER)
        def choose(original: Any, function: str, *package: Any, **options: Any) -> Any:
            return original(function, "no kernel package")


def let_absent_encoders_read_constants() -> None:
    """vLLM builds an encoder that is turned off on the meta device, where Qwen3-Omni's raises."""

    @around(utils, "no_init_weights")
    @contextlib.contextmanager
    def build(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with original(*args, **kwargs), _ConstantsOnTheHost():
            yield


class _ConstantsOnTheHost(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_a_number = function is torch.tensor and args and isinstance(args[0], int | float)
        return function(*args, **({"device": "cpu"} if is_a_number else {}) | (kwargs or {}))


@functools.cache
def do_without_a_processor() -> None:
    """vLLM's Transformers backend loads one to learn which media it is to turn off.

    Images are not among those that it is told of, since their positions would need one too.
    """
    backend = importlib.import_module("vllm.model_executor.models.transformers.multimodal")
    around(backend.MultiModalProcessingInfo, "get_supported_mm_limits")(lambda *_: {"video": None})
