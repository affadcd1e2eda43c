"""What the runner gives the model in one step."""

from typing import Any

import torch
from vllm.model_executor.models.interfaces import requires_raw_input_tokens


class ModelInputs:
    def __init__(self, runner: Any, batch: Any, embeddings: Any, own: dict[str, Any]) -> None:
        """`own` are those that the model's state adds or replaces, such as M-RoPE's positions."""
        self._runner, self._real = runner, batch.num_tokens
        takes_tokens = embeddings is None or requires_raw_input_tokens(runner.model)
        self.arguments = {
            "input_ids": batch.input_ids if takes_tokens else None,
            "positions": batch.positions,
            "inputs_embeds": embeddings,
            "intermediate_tensors": None,
        } | own
        self._tokens, self._embeddings = batch.input_ids, embeddings
        self._positions = [batch.positions, *([own["positions"]] if "positions" in own else [])]
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []

    def poison_padding(self, seeded: torch.Generator) -> None:
        """Padding rows keep the inputs of whichever step last used them."""
        if len(self._tokens) > self._real:
            self._tokens[self._real :].random_(0, self._runner.vocab_size, generator=seeded)
            for positions in self._positions:
                longest = self._runner.max_model_len
                positions[..., self._real :].random_(0, longest, generator=seeded)
            if self._embeddings is not None:
                self._embeddings[self._real :].normal_(generator=seeded)

    def keep(self) -> None:
        """Comes before the forward, which may sum its residual up in the embeddings."""
        tensors = (self._tokens, *self._positions, self._embeddings)
        self._kept = [(tensor, tensor.clone()) for tensor in tensors if tensor is not None]

    def restore(self) -> None:
        for tensor, values in self._kept:
            tensor.copy_(values)


class PaddedLengths:
    """The runner's buffers with a length for each request. That of a padding request must be 0."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        buffers = (runner.pcp_manager or runner).input_buffers
        names = ["seq_lens", *(["dcp_local_seq_lens"] if runner.use_dcp else [])]
        self._buffers = {name: getattr(buffers, name) for name in names}

    def make_stale(self) -> None:
        """As after a wider step."""
        for buffer in self._buffers.values():
            buffer.fill_(1)

    def of_padding(self, descriptor: Any) -> dict[str, torch.Tensor]:
        """They reach the host with the next wait for the GPU."""
        padding = slice(
            self._runner.execute_model_state.input_batch.num_reqs, descriptor.num_reqs or 0
        )
        if padding.start >= padding.stop:
            return {}
        return {name: b[padding].to("cpu", non_blocking=True) for name, b in self._buffers.items()}
