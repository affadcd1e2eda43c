"""The same model in Transformers: the truth in float32, and how far rounding strays from it."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.masking_utils import eager_mask

from harness.evidence import NOT_FINITE

_IMPLEMENTATION = "cgcheck_reference"
_QUERIES_AT_ONCE = 512
_CALIBRATION_SHAPE = (4, 256)


class Reference:
    def __init__(self, folder: Path, device: torch.device) -> None:
        transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
        transformers.AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation=_IMPLEMENTATION
        )
        self._model = model.base_model.to(device).eval()
        self._device = device

    def hidden_states(self, tokens: list[int]) -> torch.Tensor:
        return _forward(self._model, torch.tensor([tokens], device=self._device))

    def noise(self, dtype: torch.dtype) -> float:
        """The largest row error of this model in `dtype`. No code of vLLM has a say in it."""
        if dtype == torch.float32:
            # float32 kernels may multiply in TF32, which has the mantissa of float16.
            dtype = torch.float16
        rounded = copy.deepcopy(self._model)
        for weight in rounded.parameters():
            weight.data = weight.data.to(dtype)
        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(self._model.config.vocab_size, _CALIBRATION_SHAPE, generator=seeded)
        tokens = tokens.to(self._device)
        return float(row_errors(_forward(rounded, tokens), _forward(self._model, tokens)).max())


def row_errors(rows: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    errors = (rows.float() - truth.float()).norm(dim=-1) / truth.float().norm(dim=-1)
    finite: torch.Tensor = errors.nan_to_num(nan=NOT_FINITE).clamp(max=NOT_FINITE)
    return finite


@torch.inference_mode()
def _forward(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    hidden: torch.Tensor = model(input_ids=tokens, use_cache=False).last_hidden_state
    return hidden.flatten(0, 1)


def _attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """The model's own attention, in slices to bound memory, and in float32 as kernels sum it."""
    attend = sys.modules[type(module).__module__].eager_attention_forward
    key, value = key.float(), value.float()
    slices = zip(query.split(_QUERIES_AT_ONCE, 2), mask.split(_QUERIES_AT_ONCE, 2), strict=True)
    outputs = [attend(module, q.float(), key, value, m.float(), **options)[0] for q, m in slices]
    return torch.cat(outputs, dim=1).to(query.dtype), None
