"""The same model in Transformers: the truth in float32, and how far rounding strays from it."""

import contextlib
import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from cgcheck.engine.drive.checkpoints import Checkpoints
from cgcheck.engine.models.folders import has_code, pooling_class
from cgcheck.engine.models.reference_slices import run_in_slices
from cgcheck.engine.models.weights.adapters import applied
from cgcheck.engine.tensors import rounding_type, row_errors
from cgcheck.scenarios.tokens import Weights

_TOKENS_AT_ONCE = 4096
_SHORTEST_COUNTED = 64
"""Recurrent layers pad a sequence to their chunk, so a shorter one takes no less memory."""
_CALIBRATION_SHAPE = (4, 256)


class Noise(NamedTuple):
    """The largest row errors that rounding causes in a model."""

    against_float32: float
    between_kernels: float
    """Both runs round the cache, and only one of them rounds all else."""


class Reference:
    def __init__(
        self, checkpoints: Checkpoints, device: torch.device, max_length: int, causal: bool = True
    ) -> None:
        self._causal = causal
        self._whole = [_load(folder).to(device).eval() for folder in checkpoints.models]
        self._model, self._adapters = _decoder(self._whole[0]), checkpoints.adapters
        self.device, self._max_length = device, max_length
        self.recipe = [f.name for f in (*checkpoints.models, *checkpoints.adapters)], max_length

    def hidden_states(
        self, sequences: Sequence[list[int]], weights: Sequence[Weights]
    ) -> torch.Tensor:
        """One sequence after another, each with its weights."""
        done: dict[int, torch.Tensor] = {}
        for each in dict.fromkeys(weights):
            model = self.model_of(each)
            alike = {n: sequence for n, sequence in enumerate(sequences) if weights[n] == each}
            with self._adapted(model, each.adapter):
                done |= self._in_batches(_decoder(model), alike, each.pair)
        return torch.cat([done[n][: len(sequence)] for n, sequence in enumerate(sequences)])

    def model_of(self, weights: Weights) -> Any:
        """A drafter has one checkpoint and no adapters, whatever its target has."""
        return self._whole[weights.checkpoint % len(self._whole)]

    def _adapted(self, model: Any, adapter: int) -> Any:
        if adapter and self._adapters:
            return applied(self._adapters[adapter - 1], model)
        return contextlib.nullcontext()

    def _in_batches(
        self, model: Any, sequences: dict[int, list[int]], pair: int
    ) -> dict[int, torch.Tensor]:
        """They are padded on the right, where no token of a decoder looks."""
        waiting = sorted(sequences, key=lambda index: -len(sequences[index]))
        done: dict[int, torch.Tensor] = {}
        while waiting:
            longest = len(sequences[waiting[0]])
            count = max(1, _TOKENS_AT_ONCE // max(longest, _SHORTEST_COUNTED))
            if not self._causal:
                count = sum(len(sequences[index]) == longest for index in waiting[:count])
            batch, waiting = waiting[:count], waiting[count:]
            padded = [sequences[i] + [0] * (longest - len(sequences[i])) for i in batch]
            tokens = torch.tensor(padded).to(self.device, non_blocking=True)
            done.update(zip(batch, _forward(model, tokens, pair), strict=True))
        return done

    def noise(self, dtype: torch.dtype, cache_dtype: torch.dtype | None) -> Noise:
        """Of this model in these types. No code of vLLM has a say in it."""
        with self._adapted(self._whole[0], adapter=1):  # It adds roundings of its own.
            return self._noise(dtype, cache_dtype)

    def _noise(self, dtype: torch.dtype, cache_dtype: torch.dtype | None) -> Noise:
        rounded = copy.deepcopy(self._model)
        for module in rounded.modules():
            module.cgcheck_cache_dtype = cache_dtype
        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(self._model.config.vocab_size, _CALIBRATION_SHAPE, generator=seeded)
        # A short model gets as many rows, or the largest error among them would be smaller.
        length = min(tokens.shape[1], self._max_length)
        tokens = tokens.flatten().unfold(0, length, length).to(self.device)
        exact, cached = _forward(self._model, tokens), _forward(rounded, tokens)
        for weight in rounded.parameters():
            weight.data = weight.data.to(rounding_type(dtype))
        rows = _forward(rounded, tokens)
        noise, between = (float(row_errors(rows, truth).max()) for truth in (exact, cached))
        return Noise(noise, min(noise, between))


def _load(folder: Path) -> Any:
    own = pooling_class(json.loads((folder / "config.json").read_bytes()))
    model = (own or transformers.AutoModelForCausalLM).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        use_kernels=False,  # The default takes kernels from the Hub in place of plain PyTorch.
        trust_remote_code=has_code(folder),
    )
    run_in_slices(model)
    return model


def _decoder(model: Any) -> Any:
    """Llama 4 is its own base model."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


@torch.inference_mode()
def _forward(model: Any, tokens: torch.Tensor, pair: int = 0) -> torch.Tensor:
    types = {}
    if pair:
        second = torch.arange(tokens.shape[1], device=tokens.device) >= pair
        types["token_type_ids"] = second.long().expand_as(tokens)
    hidden: torch.Tensor = model(input_ids=tokens, use_cache=False, **types).last_hidden_state
    if base := getattr(model.config, "dim_model_base", None):
        hidden *= base / model.config.hidden_size  # vLLM's MiniCPM does this before its head.
    return hidden
