"""Draws LoRA adapters in PEFT's format, and applies them to Transformers' model."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from cgcheck.core.errors import BrokenRun

_OF_A_DECODER = r"(?:self_attn|mlp)\.(?:q|k|v|o|gate|up|down)_proj"
_OF_BERT = r"attention\.self\.(?:query|key|value)|(?:intermediate|output)\.dense"
_ADAPTED = re.compile(rf"(.*\.(?:{_OF_A_DECODER}|{_OF_BERT}))\.weight")
_STRENGTH = 0.25
"""Of what an adapter adds to a layer's output, against that output. A skipped one then shows."""
_FILE, _PREFIX = "adapter_model.safetensors", "base_model.model."


def write(model: Path, seed: int, rank: int, folder: Path) -> None:
    seeded, tensors, targets = torch.Generator().manual_seed(seed), {}, set()
    for name, weight in sorted(load_file(model / "model.safetensors").items()):
        if not (found := _ADAPTED.fullmatch(name)):
            continue
        rows, columns = weight.shape
        down = torch.randn(rank, columns, generator=seeded) / columns**0.5
        up = torch.randn(rows, rank, generator=seeded) / rank**0.5
        # Row by row, so that the channels which are left to the routers stay untouched.
        up *= _STRENGTH * weight.float().norm(dim=1, keepdim=True)
        targets.add(found[1].rpartition(".")[2])
        for part, values in (("A", down), ("B", up)):
            tensors[f"{_PREFIX}{found[1]}.lora_{part}.weight"] = values.bfloat16()
    if not tensors:
        raise BrokenRun("enable_lora: the model has no projection that cgcheck draws adapters for")
    save_file(tensors, folder / _FILE)
    config = {"r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def applied(folder: Path, model: Any) -> Iterator[None]:
    tensors = {name: t.to(model.device).float() for name, t in load_file(folder / _FILE).items()}
    with contextlib.ExitStack() as undo:
        for name, down in tensors.items():
            module, is_down, _ = name.removeprefix(_PREFIX).partition(".lora_A.")
            if is_down:
                add = functools.partial(_add, down, tensors[name.replace("lora_A", "lora_B")])
                undo.enter_context(model.get_submodule(module).register_forward_hook(add))
        yield


def _add(down: torch.Tensor, up: torch.Tensor, _: Any, inputs: Any, output: Any) -> Any:
    return output + inputs[0] @ down.T.to(output) @ up.T.to(output)
