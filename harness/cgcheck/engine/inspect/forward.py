"""The forward of the step that has just run, to be run again on the same padded metadata."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture
from vllm.forward_context import BatchDescriptor

from cgcheck.core.step import Query
from cgcheck.engine.inspect.model_call import ModelCall
from cgcheck.engine.inspect.model_inputs import ModelInputs
from cgcheck.engine.observe.recorder import Recorder
from cgcheck.engine.observe.walk import owner_of


class FreshCapture(NamedTuple):
    graphs: list[Any]
    """One full graph, or the pieces of a piecewise one."""
    replay: Callable[[], None]


class Forward:
    """Each way to run it leaves the hidden states in `output`, where the step itself did."""

    def __init__(self, recorder: Recorder, inputs: ModelInputs) -> None:
        runner = recorder.runner
        self.recorder, self.inputs = recorder, inputs
        self._runner, self._descriptor = runner, recorder.descriptor
        self._state = runner.execute_model_state
        self._call = ModelCall(runner, self._descriptor, inputs)
        self.batch = self._state.input_batch
        self._results = _tensors(recorder.sent or self._state.hidden_states)
        self.output = self._results[0]
        self.outputs: list[torch.Tensor] = [*self._results, *(self._state.aux_hidden_states or ())]
        """With those of inner layers, which a drafter may read."""
        self.graphs = recorder.replayed
        self.eager_replayed = False
        self._full = self._descriptor.cg_mode == CUDAGraphMode.FULL
        self.has_padded_metadata = self._full and len(self.output) > self.batch.num_tokens
        self.has_only_padding = self._full and not self.batch.num_tokens
        """Under prefill context parallelism, a rank may get none of a step's decodes."""
        self._parallel = runner.parallel_config
        self.mixes_with_eager_ranks = self._parallel.disable_custom_all_reduce

    def rows(self) -> torch.Tensor:
        """A copy of what the latest run has put out."""
        return torch.cat([each.flatten(1) for each in self._results], dim=1)

    def tokens(self, queries: Sequence[Query]) -> list[tuple[int, int]]:
        """The request and the position of each real row."""
        spans = {str(query.request): (query.start, query.count) for query in queries}
        found = list(map(spans.__getitem__, self.batch.req_ids))
        if self._runner.pcp_manager:  # This rank has some chunks of them.
            chunks = self.batch.num_computed_tokens_np, self.batch.num_scheduled_tokens
            found = list(zip(*(each.tolist() for each in chunks), strict=True))
        named = zip(self.batch.req_ids, found, strict=True)
        return [(int(name), start + n) for name, (start, count) in named for n in range(count)]

    def replay(self) -> None:
        if self._full:
            self._call.as_dispatched()
        elif self.graphs:
            self._run_pieces(BatchDescriptor)
        else:
            self.eager()

    def eager(self) -> None:
        replays = self.recorder.replays
        self._call_model(CUDAGraphMode.NONE)
        self.eager_replayed |= self.recorder.replays != replays

    @contextlib.contextmanager
    def captured_bounds(self) -> Iterator[bool]:
        """Raises each `max_...` of the metadata to its value in the graph, and says if any rose."""
        captured = self.recorder.captured_scalars(self.graphs[0]) if self._full else {}
        with contextlib.ExitStack() as undo:
            raised = False
            for (layer, path), bound in captured.items():
                name = path.rpartition(".")[2]
                if not (name.startswith("max_") and type(bound) is int):
                    continue
                owner = owner_of(self._state.attn_metadata[layer], path)
                live = getattr(owner, name, None)
                if type(live) is int and live < bound and not isinstance(owner, tuple):
                    # A frozen dataclass forbids a plain assignment.
                    undo.callback(object.__setattr__, owner, name, live)
                    object.__setattr__(owner, name, bound)
                    raised = True
            yield raised

    def waits_for_the_gpu(self) -> bool:
        """Whether this metadata sends the forward down a path that no full graph can hold."""
        if not (self._full and self.output.is_cuda):
            return False
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._call_model(CUDAGraphMode.NONE)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return any("called a synchronizing" in str(warning.message) for warning in caught)

    def capture(self) -> FreshCapture:
        """This very step, captured afresh."""
        with self.recorder.setting_aside() as graphs, self._custom_all_reduce():
            return FreshCapture(
                graphs, self._capture_whole() if self._full else self._capture_pieces()
            )

    def _custom_all_reduce(self) -> Any:
        """It has to tell its peers about the buffers of each new graph."""
        if self._parallel.world_size == 1 or self._parallel.disable_custom_all_reduce:
            return contextlib.nullcontext()
        return graph_capture(self._runner.device, stream=torch.cuda.current_stream())

    def _capture_whole(self) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Not on vLLM's stream: a graph that is dropped frees the cuBLAS workspace of its stream.
        # A capture that fails stays on its own, unless the outer context switches back.
        with _on(torch.cuda.current_stream()), torch.cuda.graph(graph):
            self._call_model(CUDAGraphMode.FULL)
        return graph.replay

    def _capture_pieces(self) -> Callable[[], None]:
        """vLLM captures for a descriptor that it has not seen, and one of a new class is such."""
        run = functools.partial(self._run_pieces, type("Fresh", (BatchDescriptor,), {}))
        with _on(self.graphs[0].stream):
            run()
        return run

    def _run_pieces(self, descriptor: type) -> None:
        self._keep(self._call.pieces(descriptor))

    def _call_model(self, mode: Any) -> None:
        self._keep(self._call.direct(mode))

    def _keep(self, result: Any) -> None:
        for kept, new in zip(self._results, _tensors(result), strict=True):
            kept.copy_(new[: len(kept)])


def _tensors(result: Any) -> list[torch.Tensor]:
    """The hidden states, or all that an earlier pipeline stage hands on."""
    own = result[0] if isinstance(result, tuple) else result
    return [own] if isinstance(own, torch.Tensor) else list(own.tensors.values())


@contextlib.contextmanager
def _on(stream: Any) -> Iterator[None]:
    torch.accelerator.synchronize()
    with torch.cuda.stream(stream):
        yield
    torch.accelerator.synchronize()
