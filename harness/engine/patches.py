"""Every patch of vLLM and PyTorch that an engine needs on any device."""

import contextlib
import gc
import importlib
import math
import traceback
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._dynamo.callback import on_compile_start
from vllm.v1.executor import uniproc_executor
from vllm.v1.worker.gpu import cudagraph_utils, model_runner

from harness.engine import older
from harness.engine.channel import Channel
from harness.engine.hooks import around
from harness.engine.origin import culprit
from harness.engine.recorder import Recorder
from harness.errors import BrokenRun
from harness.promise import Role
from harness.spec import Setup


def install(setup: Setup, recorder: Recorder, channel: Channel, emulated: bool) -> None:
    _size_the_cache(setup)
    _watch_cache(recorder)
    _watch_graphs(recorder, emulated)
    _watch_dispatch(recorder, model_runner, "target")
    _watch_slot_mappings(recorder, model_runner)
    _watch_slot_mappings(recorder, cudagraph_utils)
    _watch_metadata(recorder, channel, emulated)
    _watch_capture(channel)
    _watch_compilation(recorder)
    _skip_sampler_warm_up()
    older.skip_kernel_warm_up()


def watch_drafter(recorder: Recorder, adopt: Callable[[Any], None]) -> None:
    """A draft model has dispatches and metadata of its own. `adopt` gets it before the capture."""
    kinds: dict[str, Role] = {"standalone_ar": "first draft", "autoregressive": "later drafts"}
    for kind, role in kinds.items():
        module = importlib.import_module(f"vllm.v1.worker.gpu.spec_decode.{kind}.speculator")
        _watch_dispatch(recorder, module, role)
        _watch_slot_mappings(recorder, module)

    @around(model_runner.GPUModelRunner, "initialize_kv_cache")
    def initialize(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
        adopt(speculator := runner.speculator)

        @around(speculator, "_build_attn_metadata")
        def build(original: Any, *args: Any, **kwargs: Any) -> Any:
            by_layer = original(*args, **kwargs)
            recorder.metadata_built(_drafter_inputs(runner), speculator.attn_groups, by_layer)
            return by_layer

        return original(runner, *args, **kwargs)


def keep_the_store_in(folder: Path) -> None:
    """An engine ends by a kill, so its process group's file would stay in the temporary folder."""
    if hasattr(uniproc_executor, name := "get_file_store_init_method"):
        around(uniproc_executor, name)(lambda _: f"file://{folder / uuid.uuid4().hex}")


def before_forward(runner: Any, notify: Callable[[Any], None]) -> None:
    """The model's inputs are the last thing that a step prepares. `notify` gets the batch."""

    @around(runner.model_state, "prepare_inputs")
    def prepare(original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        notify(batch)
        return original(batch, *args, **kwargs)


@contextlib.contextmanager
def new_tensors_hold(value: float) -> Iterator[None]:
    """Uninitialised memory may hold anything. A dispatch mode would disturb compiled code."""

    def fill(original: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = original(*args, **kwargs)
        # A compiler that starts meanwhile makes tensors of its own types.
        if type(tensor) is torch.Tensor and tensor.is_floating_point():
            tensor.fill_(value)
        return tensor

    makers = (torch, "empty"), (torch, "empty_like"), (torch, "empty_strided")
    with contextlib.ExitStack() as undo:
        for owner, name in (*makers, (torch.Tensor, "new_empty")):
            undo.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
            around(owner, name)(fill)
        yield


@contextlib.contextmanager
def beyond_the_recompile_limit(recorder: Recorder) -> Iterator[None]:
    """A server makes no eager repeats, so what they compile must not use up a backend's limit."""
    config: Any = torch._dynamo.config
    limit, before = config.recompile_limit, recorder.compilations
    config.recompile_limit = max(limit, config.accumulated_recompile_limit)
    try:
        yield
    finally:
        config.recompile_limit = limit + recorder.compilations - before


@contextlib.contextmanager
def imports_stay_frozen() -> Iterator[None]:
    """vLLM thaws the heap twice as it starts, and then walks and copies the launcher's pages."""
    with mock.patch.object(gc, "freeze"), mock.patch.object(gc, "unfreeze"):
        yield
    gc.freeze()


def _drafter_inputs(runner: Any) -> object:
    buffers, tables = runner.speculator.input_buffers, runner.block_tables.input_block_tables
    return SimpleNamespace(drafter=buffers, drafter_block_tables=tables)


def _size_the_cache(setup: Setup) -> None:
    """Only now is it known how many cache groups there are, and how large their blocks."""

    def configure(config: Any, groups: Any) -> None:
        # A request has a partial block or a state, room to draft, and a state for each draft.
        spare = setup.limits.max_num_seqs * (2 + setup.drafts)
        blocks = (
            math.ceil(setup.limits.cache_tokens / older.block_size(g)) + spare for g in groups
        )
        config.cache_config.num_gpu_blocks_override = 1 + sum(blocks)

    older.before_sizing_the_cache(configure)


def _watch_cache(recorder: Recorder) -> None:
    @around(model_runner, "init_kv_cache")
    def allocate(original: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.caches = original(*args, **kwargs)
        return recorder.caches


def _watch_graphs(recorder: Recorder, emulated: bool) -> None:
    """Every mechanism, full or piecewise, captures and replays through this one class."""
    base: Any = torch.cuda.CUDAGraph
    if not emulated:
        from harness.graphs.cuda import ReadableGraph

        base = ReadableGraph

    class WatchedGraph(base):  # type: ignore[misc]
        def capture_begin(self, *args: Any, **kwargs: Any) -> None:
            self.stream = torch.cuda.current_stream()
            super().capture_begin(*args, **kwargs)

        def capture_end(self) -> None:
            super().capture_end()
            try:
                recorder.graph_captured(self)
            except Exception as error:
                raise BrokenRun(f"cgcheck cannot read a captured graph: {error!r}") from error

        def replay(self) -> None:
            recorder.graph_replayed(self)
            super().replay()

    torch.cuda.CUDAGraph = WatchedGraph  # type: ignore[misc]


def _watch_dispatch(recorder: Recorder, module: Any, role: Role) -> None:
    """Learns the mode and the padding, and lets a graph engine repeat its steps eagerly."""

    @around(module, "dispatch_cg_and_sync_dp")
    def dispatch(original: Any, *args: Any, need_eager: bool = False, **kwargs: Any) -> Any:
        result = original(*args, need_eager=need_eager or recorder.eager_only, **kwargs)
        recorder.dispatched(role, args[0], result[0])
        return result


def _watch_slot_mappings(recorder: Recorder, module: Any) -> None:
    """The cache is written through these, which reach a layer beside its metadata."""

    @around(module, "build_slot_mappings_by_layer")
    def build(original: Any, *args: Any, **kwargs: Any) -> Any:
        by_layer = original(*args, **kwargs)
        recorder.slots_mapped(by_layer)
        return by_layer


def _watch_metadata(recorder: Recorder, channel: Channel, emulated: bool) -> None:
    """Captures and steps both build their metadata through the runner's model state."""

    @around(model_runner.GPUModelRunner, "initialize_kv_cache")
    def initialize(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.runner = runner

        @around(runner.model_state, "prepare_attn")
        def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
            by_layer = original(*args, **kwargs)
            batch, _mode, tables, _slots, groups, *_ = args
            names = ("input_ids", "positions", "query_start_loc", "seq_lens")
            inputs: object = SimpleNamespace(
                **{name: getattr(batch, name) for name in names}, block_tables=tables
            )
            if groups is getattr(runner.speculator, "attn_groups", None):
                inputs = _drafter_inputs(runner)
            recorder.metadata_built(inputs, groups, by_layer)
            if not emulated:
                from harness.graphs.cuda import scrub_stack

                scrub_stack()
            return by_layer

        channel.enter("setting up the backend", "crash")
        return original(runner, *args, **kwargs)


def _watch_capture(channel: Channel) -> None:
    """Tells a failed capture from other failures of the start."""

    @around(model_runner.GPUModelRunner, "capture_model")
    def capture(original: Any, *args: Any, **kwargs: Any) -> Any:
        channel.enter("capturing graphs", "capture-failed")
        result = original(*args, **kwargs)
        channel.enter("warming up", "crash")
        return result


def _watch_compilation(recorder: Recorder) -> None:
    """Inside a capture it fails only if it waits for the GPU, as it does to tune a kernel."""

    def started(*args: Any) -> None:
        recorder.compilations += 1
        if torch.cuda.is_current_stream_capturing():
            line = culprit(traceback.extract_stack()) or "an unknown line"
            recorder.compiled_in_capture = recorder.compiled_in_capture or line

    on_compile_start(started)


def _skip_sampler_warm_up() -> None:
    """Nothing is sampled, and its kernels are slow to compile and crash Triton's interpreter."""
    around(model_runner.GPUModelRunner, "_dummy_sampler_run")(lambda *args, **kwargs: None)
