"""What `diagnose --real` learns of its own server: what it takes, and which graphs it replays."""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from cgcheck.core.live import Graph, Serving, Watcher
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.observe.live.recorder import LiveRecorder
from cgcheck.engine.observe.observer import MODES
from cgcheck.engine.observe.patches import drafter_modules


class ServingObserver:
    def __init__(self, runner: Any, recorder: LiveRecorder, watcher: Watcher) -> None:
        """Comes before the model is loaded."""
        self._runner, self._recorder, self._watcher = runner, recorder, watcher
        self._questions: list[Any] = []
        hooks.SELECTOR.around(self._selecting)
        hooks.EXECUTE_MODEL.after(recorder.guarded(lambda *_: self._tell(False)), on=runner)
        hooks.SAMPLE_TOKENS.after(recorder.guarded(lambda *_: self._tell(True)), on=runner)

    def serving(self) -> Serving:
        runner = self._runner
        graphs = _graphs_of(runner.cudagraph_manager, of_drafter=False)
        if drafter_modules(runner.speculator):
            managers = (m for m in vars(runner.speculator).values() if hasattr(m, "_capture_descs"))
            graphs += [graph for manager in managers for graph in _graphs_of(manager, True)]
        groups = runner.kv_cache_config.kv_cache_groups
        return Serving(
            runner.model_config.model,
            tuple(runner.get_supported_tasks()),
            runner.model_config.get_vocab_size(),
            _media(runner),
            runner.parallel_config.data_parallel_index,
            any(getattr(group, "prefix_replay_tokens", 0) for group in groups),
            tuple(sorted(set(graphs))),
            self._valid_backends(),
            _cache_tokens(runner) if runner.vllm_config.kv_transfer_config else 0,
        )

    def _selecting(self, select: Any, *args: Any, **kwargs: Any) -> Any:
        self._questions.append(kwargs.get("attn_selector_config") or args[1])
        return select(*args, **kwargs)

    def _valid_backends(self) -> tuple[str, ...]:
        """Those that every layer would take, with vLLM's first choice first."""
        capability = current_platform.get_device_capability()
        with set_current_vllm_config(self._runner.vllm_config):
            valid = [
                [
                    each.backend.name
                    for each in current_platform.get_valid_backends(capability, q)[0]
                ]
                for q in dict.fromkeys(self._questions)
            ]
        return tuple(name for name in next(iter(valid), ()) if all(name in v for v in valid))

    def _tell(self, of_drafter: bool) -> None:
        if not (self._recorder.serves and (batch := self._recorder.batch) and batch.names):
            return
        for role, seen in self._recorder.passes.items():
            if (role != "target") != of_drafter:
                continue
            if seen.replayed:
                graph = _graph(seen.descriptor, of_drafter)
                self._watcher.replayed(graph, batch.padded_tokens > batch.tokens)
            if of_drafter:
                ran = seen.mode if seen.replayed else "eager"
                self._watcher.drafted(batch, role, ran, _graphs_of(seen.manager, of_drafter))


def _media(runner: Any) -> tuple[str, ...]:
    limits = {"prompt_embeds": runner.model_config.enable_prompt_embeds}
    if runner.supports_mm_inputs:
        limits |= runner.mm_registry.get_processing_info(runner.model_config).allowed_mm_limits
    return tuple(name for name, most in limits.items() if most)


def _cache_tokens(runner: Any) -> int:
    """What vLLM logs as the GPU KV cache size."""
    if not runner.kv_cache_config.kv_cache_groups:
        return 0
    requests = get_max_concurrency_for_kv_cache_config(runner.vllm_config, runner.kv_cache_config)
    return int(requests * runner.model_config.max_model_len)


def _graphs_of(manager: Any, of_drafter: bool) -> list[Graph]:
    return [_graph(each, of_drafter) for mode in manager._capture_descs.values() for each in mode]


def _graph(descriptor: Any, of_drafter: bool) -> Graph:
    return Graph(
        of_drafter,
        MODES[descriptor.cg_mode.name],
        descriptor.num_active_loras,
        descriptor.uniform_token_count or 0,
        descriptor.num_tokens,
        descriptor.num_reqs or 0,
    )
