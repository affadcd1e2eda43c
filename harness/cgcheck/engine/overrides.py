"""Which of the overrides a started engine has, and with what value."""

import functools
import os
from typing import Any

from cgcheck.core.overrides import ARGUMENTS, VARIABLES
from cgcheck.core.spec import Setup
from cgcheck.engine.hooks import table as hooks

_ABSENT = object()


def overrides_of(setup: Setup, arguments: dict[str, Any], runner: Any) -> dict[str, str]:
    found = {}
    for name, override in ARGUMENTS.items():
        value = functools.reduce(_part, name.split("."), arguments)
        if value is not _ABSENT and value != override.own:
            found[name] = str(value)
    found |= {name: os.environ[name] for name in VARIABLES if name in os.environ}
    extensible = getattr(runner.cache_config, "enable_extensible_kv_cache", None)
    modules = {type(module).__name__ for module in runner.model.modules()}
    patched = {
        "enable_extensible_kv_cache": extensible is False and not setup.defaults and "False",
        "sampler": "the scenario's tokens",
        "draft sampler": setup.drafts and "the scenario's tokens",
        "router kernel": "GateLinear" in modules
        and hooks.SMALL_ROUTER_LIMIT.is_loaded()
        and "cuBLAS",
        "mHC splits": hooks.MIXER_SPLITS.is_loaded() and "1",
    }
    return found | {name: str(value) for name, value in patched.items() if value}


def _part(table: Any, key: str) -> Any:
    return table.get(key, _ABSENT) if isinstance(table, dict) else _ABSENT
