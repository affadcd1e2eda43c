"""The KV connector of a twin. It has one only if the line's keeps its blocks in host memory.

Any other talks to a peer, a service or a disk of the deployment, which a twin must not write to.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from cgcheck.core.deployment import Gap, Resolved
from cgcheck.core.features import HOST_CONNECTOR, why_unchecked
from cgcheck.core.spec import Setup
from cgcheck.diagnose.line import flag

CONNECTOR = ("kv_transfer_config", "kv_offloading_size", "kv_offloading_backend")
_EXTRA = "kv_connector_extra_config"
_ONLY_THAT = f"a twin has only vLLM's {HOST_CONNECTOR['kv_connector']}, with blocks in host memory"


def flags_of(given: Mapping[str, Any]) -> str:
    """The flags with which the line asks for a connector."""
    return " and ".join(flag(name) for name in CONNECTOR[:2] if given.get(name))


def with_a_connector(
    setups: list[Setup],
    given: Mapping[str, Any],
    variables: Mapping[str, str],
    resolved: Resolved,
    gaps: list[Gap],
) -> list[Setup]:
    """It takes an engine of its own, as waiting for transfers would hide a race between steps."""
    config, lacking = host_connector(given, variables)
    gaps += lacking
    if not config:
        return []
    served = next((each for each in setups if each.vllm_scheduler), setups[0])
    options = served.options | {"kv_transfer_config": config}
    options.pop("data_parallel_size", None)  # Each of those ranks has a connector of its own.
    loading = replace(served, name="twin-connector", vllm_scheduler=True, options=options)
    if why := resolved.no_connector or why_unchecked(loading):
        gaps.append(Gap(f"{flags_of(given)}, as {why}", flags_of(given)))
    return [] if why else [loading]


def host_connector(
    given: Mapping[str, Any], variables: Mapping[str, str]
) -> tuple[dict[str, Any] | None, list[Gap]]:
    """The twin's `kv_transfer_config`, and what it lacks of the line's."""
    if not (flags := flags_of(given)):
        return None, []
    config = given.get("kv_transfer_config") or {}
    name, extra = config.get("kv_connector"), dict(config.get(_EXTRA) or {})
    if given.get("kv_offloading_size"):  # vLLM then picks the connector, whatever the config names.
        simple = variables.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0"
        native = given.get("kv_offloading_backend", "native") == "native" and not simple
        name = HOST_CONNECTOR["kv_connector"] if native else None
    own_store = extra.get("spec_name", "CPUOffloadingSpec") != "CPUOffloadingSpec"
    if name != HOST_CONNECTOR["kv_connector"] or own_store:
        return None, [Gap(f"{flags}, as {_ONLY_THAT}", flags)]
    late = extra.pop("async_init", False)
    gaps = [Gap("the KV connector's setup in the background (async_init)")] if late else []
    return HOST_CONNECTOR | {_EXTRA: extra | HOST_CONNECTOR[_EXTRA]}, gaps
