"""What the runner gives the model in one step."""

from typing import Any

import torch
from vllm.model_executor.models.interfaces import requires_raw_input_tokens


class ModelInputs:
    def __init__(self, runner: Any, batch: Any, embeddings: Any, own: dict[str, Any]) -> None:
        """`own` are those that the model's state adds or replaces, such as M-RoPE's positions."""
        self._runner, self.batch, self._real = runner, batch, batch.num_tokens
        received = None if runner.is_first_pp_rank else _from_the_last_stage(runner, batch)
        embedded = embeddings is not None or received is not None
        takes_tokens = not embedded or requires_raw_input_tokens(runner.model)
        self.arguments = {
            "input_ids": batch.input_ids if takes_tokens else None,
            "positions": batch.positions,
            "inputs_embeds": embeddings,
            "intermediate_tensors": received,
        } | own
        self.tokens = batch.input_ids
        given = (embeddings, *(() if received is None else received.tensors.values()))
        self.activations = [tensor for tensor in given if tensor is not None]
        """What the model gets in place of tokens."""
        self._positions = [batch.positions, *([own["positions"]] if "positions" in own else [])]
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._before: _ModelState | None = None
        self._after: _ModelState | None = None

    def poison_padding(self, seeded: torch.Generator) -> None:
        """Padding rows keep the inputs of whichever step last used them."""
        if len(self.tokens) > self._real:
            self.tokens[self._real :].random_(0, self._runner.vocab_size, generator=seeded)
            for positions in self._positions:
                longest = self._runner.max_model_len
                positions[..., self._real :].random_(0, longest, generator=seeded)
            for rows in self.activations:
                if rows.is_floating_point() and len(rows) == len(self.tokens):
                    rows[self._real :].normal_(generator=seeded)

    def keep(self) -> None:
        """Comes before the forward, which may sum its residual up in the embeddings."""
        tensors = (self.tokens, *self._positions, *self.activations)
        self._kept = [(tensor, tensor.clone()) for tensor in tensors]
        if self._runner.uses_inputs_embeds:
            self._before = _ModelState(self._runner, len(self.tokens))

    @property
    def kept(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The real rows' tokens and positions, as the forward found them."""
        (_, tokens), (_, positions), *_ = self._kept
        return tokens[: self._real], positions[: self._real]

    def restore(self) -> None:
        for tensor, values in self._kept:
            tensor.copy_(values)
        if self._before:
            self._after = self._after or _ModelState(self._runner, len(self.tokens))
            self._before.restore()

    def leave(self) -> None:
        """After the last rerun, the model is again as the step's own forward left it."""
        if self._after:
            self._after.restore()


class _ModelState:
    """What a multimodal model notes beside its embeddings, and its forward reads and clears.

    Qwen3-VL clears buffers that have a row for each token. ERNIE 4.5 VL sets its mask to None.
    """

    def __init__(self, runner: Any, tokens: int) -> None:
        self._own = own = vars(runner.get_model())
        self._attributes = {name: value for name, value in own.items() if not callable(value)}
        held = (value if isinstance(value, list) else [value] for value in own.values())
        tensors = (each for values in held for each in values if isinstance(each, torch.Tensor))
        rows = (each[:tokens] for each in tensors if each.shape[:1] == (runner.max_num_tokens,))
        self._rows = [(each, each.clone()) for each in rows]

    def restore(self) -> None:
        self._own.update(self._attributes)
        for rows, values in self._rows:
            rows.copy_(values)


def _from_the_last_stage(runner: Any, batch: Any) -> Any:
    """Views of the runner's buffers. Before 0.36, each tensor has a row for each token."""
    buffers, tokens = runner.intermediate_tensors, batch.num_tokens_after_padding
    views = getattr(runner.pp_handler, "intermediate_tensor_inputs", None)
    return views(buffers, tokens) if views else buffers[:tokens]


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
