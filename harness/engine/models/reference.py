"""The same model in Transformers: the truth in float32, and how far rounding strays from it."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from harness.core.errors import BrokenRun
from harness.core.step import Query, Step
from harness.engine.models.reference_cache import ReferenceCache
from harness.engine.models.reference_slices import run_in_slices
from harness.engine.models.weights import has_code
from harness.engine.tensors import row_errors
from harness.scenarios.tokens import Tokens

_TOKENS_AT_ONCE = 4096
_SHORTEST_COUNTED = 64
"""Recurrent layers pad a sequence to their chunk, so a shorter one takes no less memory."""
_CALIBRATION_SHAPE = (4, 256)
_MOST_NOISE = 0.2
_CACHE_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "auto": None,
}


class Noise(NamedTuple):
    """The largest row errors that rounding causes in a model."""

    against_float32: float
    between_kernels: float
    """Both runs round the cache, and only one of them rounds all else."""


class Reference:
    def __init__(self, folder: Path, device: torch.device, max_length: int) -> None:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            use_kernels=False,  # The default takes kernels from the Hub in place of plain PyTorch.
            trust_remote_code=has_code(folder),
        )
        run_in_slices(model)
        self._model = model.base_model.to(device).eval()
        self.device, self._max_length = device, max_length
        self.recipe = folder.name, max_length

    def cut(self, sequences: Iterable[list[int]]) -> list[list[int]]:
        """The tokens that are sampled last may lie beyond a table of positions."""
        return [sequence[: self._max_length] for sequence in sequences]

    def hidden_states(self, sequences: Sequence[list[int]]) -> torch.Tensor:
        """One sequence after another. Batches are padded on the right, where no token looks."""
        waiting = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        done: dict[int, torch.Tensor] = {}
        while waiting:
            longest = len(sequences[waiting[0]])
            count = max(1, _TOKENS_AT_ONCE // max(longest, _SHORTEST_COUNTED))
            batch, waiting = waiting[:count], waiting[count:]
            padded = [sequences[i] + [0] * (longest - len(sequences[i])) for i in batch]
            hidden = _forward(self._model, torch.tensor(padded).to(self.device, non_blocking=True))
            done.update(zip(batch, hidden, strict=True))
        return torch.cat([done[n][: len(sequence)] for n, sequence in enumerate(sequences)])

    def noise(self, dtype: torch.dtype, cache_dtype: str) -> Noise:
        """Of this model in these types. No code of vLLM has a say in it."""
        if cache_dtype not in _CACHE_DTYPES:
            known = ", ".join(_CACHE_DTYPES)
            raise BrokenRun(f"cgcheck has a tolerance for a cache of {known}, not {cache_dtype}")
        if dtype == torch.float32:
            # float32 kernels may multiply in TF32, which has the mantissa of float16.
            dtype = torch.float16
        rounded = copy.deepcopy(self._model)
        for module in rounded.modules():
            module.cgcheck_cache_dtype = _CACHE_DTYPES[cache_dtype]
        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(self._model.config.vocab_size, _CALIBRATION_SHAPE, generator=seeded)
        # A short model gets as many rows, or the largest error among them would be smaller.
        length = min(tokens.shape[1], self._max_length)
        tokens = tokens.flatten().unfold(0, length, length).to(self.device)
        exact, cached = _forward(self._model, tokens), _forward(rounded, tokens)
        for weight in rounded.parameters():
            weight.data = weight.data.to(dtype)
        rows = _forward(rounded, tokens)
        noise, between = (float(row_errors(rows, truth).max()) for truth in (exact, cached))
        if noise > _MOST_NOISE:
            raise BrokenRun(f"rounding alone moves a row by {noise:.3g}, so no fault would show")
        return Noise(noise, min(noise, between))


class Truth:
    """What one model must compute for one scenario."""

    def __init__(
        self,
        reference: Reference,
        tokens: Tokens,
        steps: Iterable[Step],
        shared: ReferenceCache | None,
    ) -> None:
        # Rejected drafts lead off the request's own sequence, and need one of theirs.
        astray = [query for step in steps for query in step.queries if query.rejected]
        sequences = reference.cut([*tokens.of.values(), *map(tokens.through, astray)])
        keys: list[int | Query] = [*tokens.of, *astray]
        self._shared, self._recipe = shared, (reference.recipe, sequences)
        rows = shared.take(self._recipe) if shared else None
        self._all = (
            reference.hidden_states(sequences) if rows is None else rows.to(reference.device)
        )
        self._rows = dict(zip(keys, self._all.split(list(map(len, sequences))), strict=True))

    def share(self) -> None:
        if self._shared:
            self._shared.put(self._recipe, self._all)

    def rows(self, spans: Iterable[Query]) -> torch.Tensor:
        return torch.cat(
            [self._rows[q if q.rejected else q.request][q.start : q.end] for q in spans]
        )


@torch.inference_mode()
def _forward(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    hidden: torch.Tensor = model(input_ids=tokens, use_cache=False).last_hidden_state
    return hidden
