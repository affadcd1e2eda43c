"""The forward of the step that has just run, to be run again on the same padded metadata."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, set_forward_context


class Forward:
    """Each way to run it leaves the hidden states in `output`, where the step itself did."""

    def __init__(self, runner: Any, descriptor: Any) -> None:
        self._runner, self._descriptor = runner, descriptor
        self._state = runner.execute_model_state
        self._manager = runner.cudagraph_manager
        self.batch = self._state.input_batch
        self.output: torch.Tensor = self._state.hidden_states
        self.graphed = descriptor.cg_mode != CUDAGraphMode.NONE
        full = descriptor.cg_mode == CUDAGraphMode.FULL
        self.full_graph: Any = self._manager.graphs[descriptor] if full else None
        self._inputs = {
            "input_ids": self.batch.input_ids,
            "positions": self.batch.positions,
            "inputs_embeds": None,
            "intermediate_tensors": None,
            **runner.model_state.prepare_inputs(self.batch, runner.req_states),
        }

    def replay(self) -> None:
        if self.full_graph:
            self._manager.run_fullgraph(self._descriptor)
            return
        with self._context(CUDAGraphMode.PIECEWISE):
            self.output.copy_(self._manager.run_pw_graph(self._runner.model, self._inputs))

    def eager(self) -> None:
        self._call_model(CUDAGraphMode.NONE)

    def capture(self) -> Any:
        """A full graph of this very step, in a pool of its own."""
        graph = self.full_graph.unwatched()
        # Not on vLLM's stream: a graph that is dropped frees the cuBLAS workspace of its own.
        with torch.cuda.graph(graph):
            self._call_model(CUDAGraphMode.FULL)
        return graph

    def _call_model(self, mode: Any) -> None:
        with self._context(mode):
            self.output.copy_(self._runner.model(**self._inputs))

    def _context(self, mode: Any) -> Any:
        tokens = self.batch.num_tokens_after_padding
        return set_forward_context(
            self._state.attn_metadata,
            self._runner.vllm_config,
            num_tokens=tokens,
            cudagraph_runtime_mode=mode,
            batch_descriptor=BatchDescriptor(num_tokens=tokens),
            slot_mapping=self._state.slot_mappings_by_layer,
            is_padding=self.batch.is_padding,
        )
