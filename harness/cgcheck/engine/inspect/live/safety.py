"""Which live steps cannot be rerun without a trace."""

from typing import Any


def why_not_this_server(runner: Any, is_our_own: bool) -> str:
    config, connector = runner.vllm_config, getattr(runner.kv_connector, "kv_connector", None)
    if getattr(config.attention_config, "hisparse_config", None):
        return "HiSparse moves the KV cache during a forward"
    if connector and connector.requires_piecewise_for_cudagraph(
        config.kv_transfer_config.kv_connector_extra_config
    ):
        return "the KV connector copies each layer's cache during a forward"
    if getattr(config.parallel_config, "enable_elastic_ep", False):
        return "the ranks can change under elastic expert parallelism"
    if config.parallel_config.enable_eplb and not is_our_own:
        return "a rerun would count towards the load of its experts"
    return ""


def why_not_this_step(scheduled: Any, descriptor: Any) -> str:
    if getattr(descriptor, "num_ubatches", 1) > 1:
        return "it was split into micro-batches"
    if getattr(scheduled, "has_sync_kv_loads", False):
        return "the KV connector loaded a cache for it"
    return ""
