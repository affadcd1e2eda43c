"""Calls the model again as the runner has just done, with or without its graph."""

from typing import Any

from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, set_forward_context

from cgcheck.engine.inspect.model_inputs import ModelInputs


class ModelCall:
    """Comes between a step's forward and its sampling, and uses the step's padded metadata."""

    def __init__(self, runner: Any, descriptor: Any, inputs: ModelInputs) -> None:
        self._runner, self._descriptor, self._inputs = runner, descriptor, inputs
        self._state, self._manager = runner.execute_model_state, runner.cudagraph_manager

    def as_dispatched(self) -> Any:
        if self._descriptor.cg_mode == CUDAGraphMode.FULL:
            return self._manager.run_fullgraph(self._descriptor)
        return self.direct() if self._descriptor.cg_mode == CUDAGraphMode.NONE else self.pieces()

    def pieces(self, descriptor: type = BatchDescriptor) -> Any:
        with self._context(CUDAGraphMode.PIECEWISE, descriptor):
            return self._manager.run_pw_graph(self._runner.model, self._inputs.arguments)

    def direct(self, mode: Any = CUDAGraphMode.NONE, compiled: bool = True) -> Any:
        """vLLM itself skips torch.compile in a step that has an encoder-decoder's encoder."""
        plain = not compiled or bool(self._inputs.arguments.get("encoder_outputs"))
        with self._context(mode, skip_compiled=plain):
            return self._runner.model(**self._inputs.arguments)

    def uncompiled(self) -> Any:
        return self.direct(compiled=False)

    def _context(self, mode: Any, descriptor: type = BatchDescriptor, **more: Any) -> Any:
        batch = self._state.input_batch
        tokens, adapters = batch.num_tokens_after_padding, {}
        if self._runner.lora_config:
            adapters["num_active_loras"] = self._descriptor.num_active_loras
        agreed = getattr(self._state, "dp_sync_state", None)
        return set_forward_context(
            self._state.attn_metadata,
            self._runner.vllm_config,
            num_tokens=tokens,
            num_tokens_across_dp=agreed and agreed.num_tokens_across_dp,
            cudagraph_runtime_mode=mode,
            batch_descriptor=descriptor(num_tokens=tokens, **adapters),
            slot_mapping=self._state.slot_mappings_by_layer,
            is_padding=batch.is_padding,
            **more,
        )
