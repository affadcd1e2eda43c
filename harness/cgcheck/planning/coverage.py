"""Why a builder or a capture of vLLM is not checked."""

import functools
import re

from msgspec import Struct

from cgcheck.core.files import read_toml
from cgcheck.planning.inventory import Inventory
from cgcheck.planning.matrix import CASES

NEW = "new: no setup is known to reach it"
_NOT_DUE = {
    r"\.amd\.|rocm|aiter": "only for AMD GPUs",
    r"xpu": "only for Intel GPUs",
    r"\.cpu[._]|\.amx_": "only for CPUs",
    r"\.test_|\.benchmarks\.|autotune": "a test, a benchmark or a tuner, and no part of a step",
}
"""By how vLLM names things, so that these hold in any release."""


class _Group(Struct, forbid_unknown_fields=True):
    why: str
    names: list[str]
    capabilities: list[int] = []
    """Only GPUs of these major compute capabilities take them."""
    due: bool = True


class _File(Struct, forbid_unknown_fields=True):
    group: list[_Group]


class Gap(Struct, frozen=True):
    why: str
    due: bool
    """An engine on this GPU could have it."""


@functools.cache
def listed() -> dict[str, _Group]:
    groups = read_toml(CASES / "coverage.toml", _File, 0).group
    return {f"vllm.{name}": group for group in groups for name in group.names}


def gap_of(name: str, capability: str) -> Gap:
    """For a qualified name that no engine has recorded, on a GPU of a capability such as 9.0."""
    if group := listed().get(name):
        majors = list(map(str, group.capabilities))
        if majors and capability.partition(".")[0] not in majors:
            return Gap(f"only for compute capability {' or '.join(majors)}", due=False)
        return Gap(group.why, group.due)
    for pattern, why in _NOT_DUE.items():
        if re.search(pattern, name, re.IGNORECASE):
            return Gap(why, due=False)
    return Gap(NEW, due=True)


def new_code(inventory: Inventory) -> tuple[str, ...]:
    """What another release or a fork has brought."""
    names = (*inventory.builders, *inventory.captures)
    return tuple(name for name in names if gap_of(name, "").why == NEW)
