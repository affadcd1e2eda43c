"""What a backend is for, if not for the setups."""

import contextlib
import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import vllm
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

_IN_A_MODEL = re.compile(r"vllm\.models\.(\w+)\.(amd\.)?")
GENERATIONS = range(8, 13)
_MODELS = {
    (False, False): "without latent attention",
    (True, False): "with latent attention",
    (False, True): "whose image tokens attend in both directions",
}
"""By `use_mla` and `use_mm_prefix`."""
_MENTION = re.compile(r"\bAttentionBackendEnum\.([A-Z]\w+)")


def why_not_offered(member: Any, may_import: bool = False) -> str:
    """Empty if neither a platform nor a model of vLLM has a use for it."""
    inside = _IN_A_MODEL.match(member.get_path())
    if inside and inside[2]:
        return f"only the model {inside[1]} uses it, and only on AMD GPUs"
    if inside and may_import and (generations := _other_generations(member)):
        return f"only the model {inside[1]} uses it, and only at compute capability {generations}"
    platforms = _mentioned_in("platforms")[member.name]
    if "cuda" in platforms:
        return _conditions(member)
    if platforms:
        return f"vLLM offers it only on the platform {' or '.join(platforms)}"
    if models := [inside[1]] if inside else _mentioned_in("model_executor/models")[member.name]:
        return f"only the model {' or '.join(models)} uses it, and no setup selects it"
    return ""


def _other_generations(member: Any) -> str:
    """Those that it declares, unless this GPU is of one."""
    with contextlib.suppress(Exception):
        supports = member.get_class().supports_compute_capability
        if not supports(current_platform.get_device_capability()):
            return _listed(major for major in GENERATIONS if supports(DeviceCapability(major, 0)))
    return ""


def _listed(generations: Iterable[int]) -> str:
    return " or ".join(f"{major}.x" for major in generations)


def _conditions(member: Any) -> str:
    """On which GPUs and for which models vLLM's CUDA platform ranks it."""
    ranking: Any = getattr(sys.modules.get("vllm.platforms.cuda"), "_get_backend_priorities", None)
    offered: defaultdict[int, list[str]] = defaultdict(list)
    for major, (mla, prefix) in itertools.product(GENERATIONS, _MODELS):
        with contextlib.suppress(TypeError):  # A release may lack the function, or a parameter.
            more = {"use_mm_prefix": True} if prefix else {}
            if member in ranking(mla, DeviceCapability(major, 0), num_heads=16, **more):
                offered[major].append(_MODELS[mla, prefix])
    if models := offered.get(current_platform.get_device_capability().major):
        return f"vLLM offers it only for models {models[0]}, and no setup has one"
    generations = _listed(offered)
    return generations and f"vLLM offers it only at compute capability {generations}"


@functools.cache
def _mentioned_in(folder: str) -> defaultdict[str, list[str]]:
    modules = defaultdict(list)
    for file in sorted((Path(vllm.__file__).parent / folder).glob("*.py")):
        for name in set(_MENTION.findall(file.read_text(encoding="utf-8"))):
            modules[name].append(file.stem)
    return modules
