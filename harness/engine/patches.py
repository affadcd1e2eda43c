"""Every patch of vLLM and PyTorch that an engine needs on any device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.gpu import cudagraph_utils, model_runner

from harness.engine.channel import Channel
from harness.engine.recorder import Recorder
from harness.errors import BrokenRun


def install(recorder: Recorder, channel: Channel, emulated: bool) -> None:
    _watch_graphs(recorder, emulated)
    _watch_dispatch(recorder)
    _watch_slot_mappings(recorder)
    _watch_metadata(recorder, channel, emulated)
    _watch_capture(channel)
    _skip_sampler_warm_up()


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with a function that gets the original as its first argument."""
    if not hasattr(owner, name):
        where = getattr(owner, "__name__", type(owner).__name__)
        raise BrokenRun(f"this vLLM has no {where}.{name}, which cgcheck relies on")
    original = getattr(owner, name)

    def replace(replacement: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)

    return replace


def _watch_graphs(recorder: Recorder, emulated: bool) -> None:
    """Every mechanism, full or piecewise, captures and replays through this one class."""
    base: Any = torch.cuda.CUDAGraph
    if not emulated:
        from harness.graphs.cuda import ReadableGraph

        base = ReadableGraph

    class WatchedGraph(base):  # type: ignore[misc]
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


def _watch_dispatch(recorder: Recorder) -> None:
    """Learns the mode and the padding, and lets a graph engine repeat its steps eagerly."""

    @_around(model_runner, "dispatch_cg_and_sync_dp")
    def dispatch(original: Any, *args: Any, need_eager: bool = False, **kwargs: Any) -> Any:
        result = original(*args, need_eager=need_eager or recorder.eager_only, **kwargs)
        recorder.dispatched(result[0])
        return result


def _watch_slot_mappings(recorder: Recorder) -> None:
    """The cache is written through these, which reach a layer beside its metadata."""
    for module in (model_runner, cudagraph_utils):

        @_around(module, "build_slot_mappings_by_layer")
        def build(original: Any, *args: Any, **kwargs: Any) -> Any:
            by_layer = original(*args, **kwargs)
            recorder.slots_mapped(by_layer)
            return by_layer


def _watch_metadata(recorder: Recorder, channel: Channel, emulated: bool) -> None:
    """Captures and steps both build their metadata through the runner's model state."""

    @_around(model_runner.GPUModelRunner, "initialize_kv_cache")
    def initialize(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.runner = runner

        @_around(runner.model_state, "prepare_attn")
        def prepare(original: Any, batch: Any, mode: Any, tables: Any, *a: Any, **k: Any) -> Any:
            by_layer = original(batch, mode, tables, *a, **k)
            recorder.metadata_built(batch, tables, by_layer)
            if not emulated:
                from harness.graphs.cuda import scrub_stack

                scrub_stack()
            return by_layer

        channel.enter("setting up the backend", "crash")
        return original(runner, *args, **kwargs)


def _watch_capture(channel: Channel) -> None:
    """Tells a failed capture from other failures of the start."""

    @_around(model_runner.GPUModelRunner, "capture_model")
    def capture(original: Any, *args: Any, **kwargs: Any) -> Any:
        channel.enter("capturing graphs", "capture-failed")
        result = original(*args, **kwargs)
        channel.enter("warming up", "crash")
        return result


def _skip_sampler_warm_up() -> None:
    """Nothing is sampled, and its kernels are slow to compile and crash Triton's interpreter."""
    _around(model_runner.GPUModelRunner, "_dummy_sampler_run")(lambda *args, **kwargs: None)
