"""Tiny models with random weights, made so that a small attention error is a large one."""

import functools
import hashlib
import json
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pytorch_utils import Conv1D

from harness.core.files import cache_folder
from harness.core.user_model import CODE

_SCORE_SPREAD = 2.0
"""The deviation of attention scores. Near zero, a long context would average any error away."""
_OWN_SCORE = 8.0
"""What every fourth head scores for the token itself, which then outweighs thousands of others."""
_HEADS_PER_MIRROR = 4
_SINK_SCORE = 5.0
"""About what a hundred keys add up to, so a sink takes a large share of the attention."""
_FORGETTING = (0.003, 0.3)
"""The range of recurrent heads' decay rates. Some then remember hundreds of tokens."""


def model_folder(config: dict[str, Any]) -> Path:
    """Writes the model on first use. Its weights are exact in bfloat16."""
    recipe = json.dumps([config, transformers.__version__, Path(__file__).read_text()])

    def write(draft: Path) -> None:
        _generate(config).save_pretrained(draft)
        _write_code(config, draft)

    return _cached(re.sub(r"\W", "_", config["model_type"])[:40], recipe, write)


def has_code(folder: Path) -> bool:
    """Only the files of a model that the user trusts ever get there."""
    return any(folder.glob("*.py"))


def build_model(config: dict[str, Any]) -> Any:
    """With Transformers' own initial weights."""
    values = json.loads(json.dumps(config), object_hook=_special_float)
    if not (code := values.pop(CODE, None)):
        parsed = transformers.AutoConfig.for_model(**values)
        return transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)
    folder = _cached("code", json.dumps(code), functools.partial(_write_code, config))
    parsed = get_class_from_dynamic_module(values["auto_map"]["AutoConfig"], folder).from_dict(
        values
    )
    parsed.name_or_path = str(folder)
    return transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=True)


def _special_float(table: dict[str, Any]) -> Any:
    return float(table["__float__"]) if set(table) == {"__float__"} else table


def _write_code(config: dict[str, Any], folder: Path) -> None:
    for name, source in config.get(CODE, {}).items():
        (folder / name).write_text(source, encoding="utf-8")


def _cached(name: str, recipe: str, write: Callable[[Path], None]) -> Path:
    folder = (
        cache_folder() / "models" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    )
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            write(draft := Path(tempfile.mkdtemp(dir=folder.parent)))
            draft.rename(folder)
    return folder


@torch.no_grad()
def _generate(config: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    model = build_model(config)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            # A quiet feed-forward layer leaves attention the larger share of the hidden state.
            gain = 0.5 if name.endswith("down_proj") else 1.0
            module.weight.normal_(0, gain * module.in_features**-0.5)
        elif isinstance(module, Conv1D):  # A linear layer, transposed.
            module.weight.normal_(0, len(module.weight) ** -0.5)
        elif isinstance(module, torch.nn.Conv1d):
            module.weight.normal_(0, module.kernel_size[0] ** -0.5)
    embeddings = model.get_input_embeddings()
    embeddings.weight.normal_(0, 0.5 / float(getattr(embeddings, "embed_scale", 1)))
    for module in model.modules():
        if all(
            isinstance(getattr(module, name, None), torch.Tensor) for name in ("A_log", "dt_bias")
        ):
            _lengthen_memory(module)
        if isinstance(getattr(module, "sinks", None), torch.Tensor):
            module.sinks.normal_(_SINK_SCORE, 1)
        if _has_plain_projections(module):
            _sharpen(module, model.config.num_attention_heads)
    return model.to(torch.bfloat16)


def _lengthen_memory(mixer: Any) -> None:
    """As initialised, a recurrent layer forgets at once, and a wrong state would hardly show."""
    slowest, fastest = map(math.log, _FORGETTING)
    mixer.A_log.copy_(torch.linspace(slowest, fastest, len(mixer.A_log)))
    mixer.dt_bias.zero_()
    if hasattr(mixer, "D"):
        # With B and C mostly positive, no head's output cancels out. The norm that follows would
        # blow the rounding error of such a row up.
        mixer.conv1d.bias[mixer.intermediate_size :] = 1


def _has_plain_projections(module: Any) -> bool:
    keys = "kv_a_proj_with_mqa" if hasattr(module, "kv_a_proj_with_mqa") else "k_proj"
    projections = (getattr(module, name, None) for name in ("q_proj", keys))
    sized = hasattr(module, "scaling") and (keys != "k_proj" or hasattr(module, "head_dim"))
    return sized and all(isinstance(found, torch.nn.Linear) for found in projections)


def _sharpen(attention: Any, heads: int) -> None:
    """Gives some query heads the weights of their keys, so that a wrong newest token shows."""
    queries = attention.q_proj.weight.unflatten(0, (heads, -1))
    if hasattr(attention, "kv_a_proj_with_mqa"):
        # Of a latent-attention key, only the rotary part is a plain projection.
        keys = attention.kv_a_proj_with_mqa.weight[None, attention.kv_lora_rank :]
        part = slice(-keys.shape[1], None)
    else:
        keys = attention.k_proj.weight.unflatten(0, (-1, attention.head_dim))
        part = slice(attention.head_dim)  # A gate may follow each head's query.
    queries *= _SCORE_SPREAD
    width = keys.shape[1]
    for head in range(0, heads, _HEADS_PER_MIRROR):
        queries[head] = 0
        key = keys[head * len(keys) // heads]
        queries[head, part] = key * _OWN_SCORE / (attention.scaling * width)
