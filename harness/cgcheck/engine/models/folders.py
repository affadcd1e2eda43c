"""The folders that vLLM and Transformers read a model from, kept in the user's cache."""

import functools
import hashlib
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from cgcheck.core.caches import cache_folder
from cgcheck.core.spec import Setup
from cgcheck.core.user_model import CODE
from cgcheck.engine.drive.checkpoints import Checkpoints
from cgcheck.engine.models.weights import adapters, draw, routing, sharpen
from cgcheck.process.resources import read
from cgcheck.scenarios.adapters import adapter_count

_ADAPTER_RANK = 8


def checkpoints_of(setup: Setup) -> Checkpoints:
    """Empty where vLLM's own layers get the weights."""
    if setup.no_reference:
        return Checkpoints(())
    models = [model_folder(setup.model, seed) for seed in range(1 + setup.takes_pauses)]
    rank = min(_ADAPTER_RANK, setup.options.get("max_lora_rank", _ADAPTER_RANK))
    return Checkpoints(models, [_adapter(models[0], n, rank) for n in range(adapter_count(setup))])


def model_folder(config: dict[str, Any], seed: int = 0) -> Path:
    """Transformers' model, written on first use. Its weights are exact in bfloat16."""
    sources = [Path(str(module.__file__)).read_text() for module in (draw, sharpen, routing)]
    recipe = json.dumps([config, transformers.__version__, sources, *filter(None, [seed])])

    def write(draft: Path) -> None:
        torch.manual_seed(seed)
        draw.draw_for_transformers(model := _build_model(config))
        model.to(torch.bfloat16).save_pretrained(draft)
        _write_code(config, draft)

    return _cached(_name(config), recipe, write)


def _adapter(model: Path, number: int, rank: int) -> Path:
    """A LoRA adapter for the model in that folder."""
    recipe = json.dumps([model.name, number, rank, Path(adapters.__file__).read_text()])
    return _cached("adapter", recipe, lambda draft: adapters.write(model, number, rank, draft))


def config_folder(config: dict[str, Any]) -> Path:
    """Without weights."""
    return _cached(_name(config), json.dumps(config), lambda draft: write_config(config, draft))


def write_config(config: dict[str, Any], folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(_values(config)))
    _write_code(config, folder)


def has_code(folder: Path) -> bool:
    """Only the files of a model that the user trusts ever get there."""
    return any(folder.glob("*.py"))


def pooling_class(config: dict[str, Any]) -> Any:
    """Transformers' class of the stated name, unless that generates text."""
    found = getattr(transformers, next(iter(config.get("architectures") or ()), ""), None)
    return None if not found or issubclass(found, transformers.GenerationMixin) else found


def _build_model(config: dict[str, Any]) -> Any:
    values = _values(config)
    if CODE not in config:
        parsed = transformers.AutoConfig.for_model(**values)
        if pooling := pooling_class(values):
            return pooling(parsed)
        return transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)
    folder = config_folder(config)
    config_class = get_class_from_dynamic_module(values["auto_map"]["AutoConfig"], folder)
    parsed = config_class.from_dict(values)
    parsed.name_or_path = str(folder)
    return transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=True)


def _values(config: dict[str, Any]) -> Any:
    stated = {key: value for key, value in config.items() if key != CODE}
    return json.loads(json.dumps(stated), object_hook=_special_float)


def _special_float(table: dict[str, Any]) -> Any:
    return float(table["__float__"]) if set(table) == {"__float__"} else table


def _write_code(config: dict[str, Any], folder: Path) -> None:
    for name, source in config.get(CODE, {}).items():
        (folder / name).write_text(source, encoding="utf-8")


def _name(config: dict[str, Any]) -> str:
    return re.sub(r"\W", "_", config["model_type"])[:40]


def _cached(name: str, recipe: str, write: Callable[[Path], None]) -> Path:
    folder = (
        cache_folder() / "models" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    )
    with filelock.FileLock(f"{folder}.lock"):
        if _checksums(folder) != read(noted := Path(f"{folder}.checksums")):
            shutil.rmtree(folder, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                write(draft)
                draft.rename(folder)
            noted.write_text(_checksums(folder))
    return folder


def _checksums(folder: Path) -> str:
    """A power cut, a full disk or a CI's cache can lose a file or change its bytes."""
    files = sorted(folder.glob("*.*"))
    return json.dumps({file.name: _checksum(file, file.stat().st_ctime_ns) for file in files})


@functools.cache
def _checksum(file: Path, changed_at: int) -> int:
    """`changed_at` only keeps a process from reading the same file twice."""
    total = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            total = zlib.crc32(chunk, total)
    return total
