"""Lets pipeline stages run under vLLM's external launcher, where each has an engine of its own."""

import functools
from typing import Any

import torch
from vllm.distributed import get_world_group

from cgcheck.engine.hooks import table as hooks


@functools.cache
def allow_stages() -> None:
    """Comes before the config. It changes nothing for an engine without stages."""

    @hooks.UNSUPPORTED_FEATURES.around
    def unsupported(original: Any, config: Any) -> list[str]:
        return [feature for feature in original(config) if "external_launcher" not in feature]

    for hook in (hooks.CACHE_LAYERS, hooks.CACHE_MEMORY):
        hook.around(_of_all_stages)

    @hooks.CACHE_PLANS.around
    def initialize(original: Any, executor: Any, plans: list[Any]) -> Any:
        own = get_world_group().rank if _has_stages(executor) else 0
        return original(executor, plans[own:])


def let_stages_send(config: Any) -> None:
    """Once the engine has started. The worker asserts its launcher's name before it sends."""
    if config.parallel_config.pipeline_parallel_size > 1:
        config.parallel_config.distributed_executor_backend = "mp"


def _has_stages(executor: Any) -> bool:
    return bool(executor.parallel_config.pipeline_parallel_size > 1)


def _of_all_stages(original: Any, executor: Any) -> list[Any]:
    """As vLLM's other executors answer: with an entry for each rank."""
    own: list[Any] = original(executor)
    if not _has_stages(executor):
        return own
    found = [None] * (world := get_world_group()).world_size
    torch.distributed.all_gather_object(found, own[0], world.cpu_group)
    return found
