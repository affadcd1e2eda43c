"""The hooks through which a recorder learns what an engine does. None changes a result."""

import sys
import traceback
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.callback import on_compile_start
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from cgcheck.core.errors import BrokenRun
from cgcheck.core.step import Role
from cgcheck.engine import older_vllm
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.hooks.hook import Hook
from cgcheck.engine.observe.backends import encoder_groups
from cgcheck.engine.observe.observer import Observer, drafter_inputs
from cgcheck.engine.observe.recorder import Recorder
from cgcheck.engine.source_line import calling_function, culprit
from cgcheck.graphs.memory import Allocator, cuda_allocator
from cgcheck.graphs.tape_memory import tape_allocator

_DRAFTERS = "vllm.v1.worker.gpu.spec_decode."


def observe(emulated: bool) -> Recorder:
    """Installs the hooks that record graphs and metadata. Call it before the engine starts."""
    recorder = Recorder(allocator(emulated))

    def take(runner: Any, *_: Any) -> None:
        recorder.runner = runner
        watch_runner(recorder, runner, emulated)

    hooks.INITIALIZE_KV_CACHE.before(take)
    hooks.EXECUTE_MODEL.after(lambda result, *_: recorder.step_launched(result))
    hooks.INIT_KV_CACHE.after(lambda caches, *_: recorder.caches.update(caches))
    watch_process(recorder, emulated)
    _watch_compilation(recorder)
    _note_how_builders_are_made(recorder)
    return recorder


def allocator(emulated: bool) -> Allocator:
    return tape_allocator() if emulated else cuda_allocator()


def watch_process(recorder: Observer, emulated: bool) -> None:
    _watch_dispatch(recorder, model_runner, "target")
    _watch_slot_mappings(recorder, hooks.SLOT_MAPPINGS)
    _watch_slot_mappings(recorder, hooks.CAPTURE_SLOT_MAPPINGS)
    _watch_graphs(recorder, emulated)


def watch_runner(recorder: Observer, runner: Any, emulated: bool) -> None:
    """Once its models are loaded, and before any capture."""
    _watch_metadata(recorder, runner, emulated)
    _watch_drafter(recorder, runner)


def _watch_graphs(recorder: Observer, emulated: bool) -> None:
    base: Any = torch.cuda.CUDAGraph
    if not emulated:
        from cgcheck.graphs.cuda import ReadableGraph

        base = ReadableGraph
    captured, replayed = map(recorder.guarded, (recorder.graph_captured, recorder.graph_replayed))

    class WatchedGraph(base):  # type: ignore[misc]
        def capture_begin(self, *args: Any, **kwargs: Any) -> None:
            self.stream, self.site = torch.cuda.current_stream(), calling_function()
            super().capture_begin(*args, **kwargs)

        def capture_end(self) -> None:
            super().capture_end()
            try:
                captured(self)
            except Exception as error:
                raise BrokenRun(f"cgcheck cannot read a captured graph: {error!r}") from error

        def replay(self) -> None:
            replayed(self)
            super().replay()

    hooks.CUDA_GRAPH.replace(WatchedGraph)


def _watch_dispatch(recorder: Observer, module: Any, role: Role) -> None:
    hook = recorder.guarded(lambda found, manager, *_: recorder.dispatched(role, manager, found[0]))
    hooks.DISPATCH.after(hook, on=module)


def _watch_slot_mappings(recorder: Observer, hook: Hook, module: Any = None) -> None:
    hook.after(recorder.guarded(lambda slots, *_: recorder.slots_mapped(slots)), on=module)


def _watch_metadata(recorder: Observer, runner: Any, emulated: bool) -> None:
    def prepared(by_layer: Any, *args: Any) -> None:
        batch, _mode, tables, _slots, groups, *_ = args
        names = ("input_ids", "positions", "query_start_loc", "seq_lens", "dcp_local_seq_lens")
        inputs: object = SimpleNamespace(
            **{name: getattr(batch, name) for name in names},
            **_multimodal_inputs(runner.model_state),
            block_tables=tables,
        )
        if groups is getattr(runner.speculator, "attn_groups", None):
            inputs = drafter_inputs(runner)
        elif runner.lora_config:
            vars(inputs)["lora"] = runner.lora_manager._adapter_manager.punica_wrapper_mapping
        recorder.metadata_built(inputs, [*groups, encoder_groups(runner)], by_layer)
        if not emulated:
            from cgcheck.graphs.cuda import scrub_stack

            scrub_stack()

    hooks.PREPARE_ATTN.after(recorder.guarded(prepared), on=runner.model_state)


def _multimodal_inputs(state: Any) -> dict[str, Any]:
    """A graph reads these buffers in place of the tokens and their positions."""
    rope = state.rope_state if isinstance(state, DefaultModelState) else None
    return {
        "inputs_embeds": state.encoder_runner.inputs_embeds if state.supports_mm_inputs else None,
        "rope_positions": rope and rope.positions,
    }


def _watch_drafter(recorder: Observer, runner: Any) -> None:
    """One with a model has dispatches and metadata of its own."""
    if not (modules := drafter_modules(speculator := runner.speculator)):
        return
    for module, role in modules.items():
        _watch_dispatch(recorder, module, role)

    def built(by_layer: Any, *_: Any) -> None:
        recorder.metadata_built(drafter_inputs(runner), speculator.attn_groups, by_layer)

    hooks.DRAFTER_METADATA.after(recorder.guarded(built), on=speculator)
    for name, module in list(sys.modules.items()):
        if name.startswith(_DRAFTERS) and hasattr(module, hooks.SLOT_MAPPINGS.name):
            _watch_slot_mappings(recorder, hooks.SLOT_MAPPINGS, module)
        own = name.startswith(_DRAFTERS) and name != f"{_DRAFTERS}speculator"
        if own and hasattr(module, hooks.DRAFTER_CAPTURE_METADATA.name):
            hooks.DRAFTER_CAPTURE_METADATA.after(recorder.guarded(built), on=module)


def drafter_modules(speculator: Any) -> dict[Any, Role]:
    """The modules in which it dispatches, in the order of their passes."""
    modules = dict.fromkeys(sys.modules[cls.__module__] for cls in type(speculator).__mro__)
    if not (dispatching := [module for module in modules if hasattr(module, hooks.DISPATCH.name)]):
        return {}
    parallel = older_vllm.drafts_in_parallel(speculator.speculative_config)
    first: Role = "parallel drafts" if parallel else "first draft"
    return {m: "later drafts" if ".autoregressive." in m.__name__ else first for m in dispatching}


def _note_how_builders_are_made(recorder: Recorder) -> None:
    @hooks.CREATE_BUILDERS.around
    def create(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.builder_arguments[tuple(group.layer_names)] = args, kwargs
        return original(group, *args, **kwargs)


def _watch_compilation(recorder: Recorder) -> None:
    """Inside a capture it fails only if it waits for the GPU, as it does to tune a kernel."""

    def started(*args: Any) -> None:
        if torch.cuda.is_current_stream_capturing():
            line = culprit(traceback.extract_stack()) or "an unknown line"
            recorder.compiled_in_capture = recorder.compiled_in_capture or line

    on_compile_start(started)
