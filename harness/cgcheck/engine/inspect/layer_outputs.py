"""Keeps what each layer of a model puts out."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves

from cgcheck.engine.hooks import table as hooks


class Taps:
    """They copy into one fixed buffer, so a graph that is captured with them fills it too."""

    def __init__(self, model: Any, rows: torch.Tensor) -> None:
        """`rows` is [layer, token, channel]. It takes a model of vLLM or of Transformers."""
        lists = ((n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.ModuleList))
        fitting = (found for found in lists if len(found[1]) == len(rows))
        # A vision tower's lists come first, and may be as long.
        name, layers = min(fitting, key=lambda found: "layer" not in found[0], default=("", ()))
        self.rows, self.names = rows, [f"{name}.{number}" for number in range(len(layers))]
        self._hooks = [
            layer.register_forward_hook(functools.partial(_keep, own))
            for layer, own in zip(layers, rows, strict=False)
        ]

    @classmethod
    def of_runner(cls, runner: Any, tokens: int) -> Self:
        model = runner.model_config
        shape = model.get_total_num_hidden_layers(), tokens, model.get_hidden_size()
        with torch.inference_mode(False):
            rows = torch.zeros(shape, dtype=model.dtype, device=runner.device)
        return cls(runner.get_model(), rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()


def _keep(buffer: torch.Tensor, layer: Any, inputs: Any, output: Any) -> None:
    """Most of vLLM's layers leave the sum of their output and the residual to the next one."""
    tensors = [each for each in tree_leaves(output) if isinstance(each, torch.Tensor)]
    if parts := [each for each in tensors if each.dim() > 1 and each.shape[-1] == buffer.shape[1]]:
        rows = functools.reduce(torch.add, [part for part in parts if part.dim() == parts[0].dim()])
        if rows.dim() == 3:  # A batch of one, or several residual streams.
            rows = rows[0] if rows.shape[0] == 1 else rows.sum(1)
        buffer[: rows.shape[0]].copy_(rows)


@contextlib.contextmanager
def uncompiled(model: Any) -> Iterator[None]:
    """Compiled code would not call a hook that came later."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if hasattr(module, hooks.DO_NOT_COMPILE.name):
                undo.enter_context(hooks.DO_NOT_COMPILE.replace(True, on=module))
        yield
