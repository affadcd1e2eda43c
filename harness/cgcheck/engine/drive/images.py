"""Gives vLLM a request's images and audio as embeddings, or else as drawn pixels."""

import itertools
import math
import random
import zlib
from types import SimpleNamespace
from typing import Any

import torch
from vllm.multimodal import inputs

from cgcheck.engine.hooks import table as hooks
from cgcheck.scenarios.images import ROWS

_CONTENT, _ENCODED = "cgcheck_tokens", "cgcheck_encoded"


def image_features(model_config: Any, prompt: list[int], as_pixels: bool = False) -> list[Any]:
    """An image is a run of the last token of the vocabulary. What precedes it seeds its content."""
    placeholder, features, start, seed = model_config.get_vocab_size() - 1, [], 0, 0
    vision = getattr(model_config.hf_config, "vision_config", None)
    merged = getattr(vision, "spatial_merge_size", 1)
    for is_image, run in itertools.groupby(prompt, placeholder.__eq__):
        size, seed = len(tokens := list(run)), zlib.crc32(repr(tokens).encode(), seed)
        if is_image:
            content = random.Random(seed).choices(range(placeholder), k=size)
            grid = [1, ROWS * merged, size // ROWS * merged]
            data = _pixels(vision, grid, seed) if as_pixels else _item(content, grid)
            place = inputs.PlaceholderRange(start, size)
            features.append(inputs.MultiModalFeatureSpec(data, "image", f"{seed}@{start}", place))
        start += size
    return features


def audio_feature(model_config: Any, first_token: int, rows: int) -> Any:
    """The output of an encoder-decoder's encoder. No two requests begin with the same token."""
    seeded = torch.Generator().manual_seed(first_token)
    output = torch.randn(rows, model_config.get_hidden_size(), generator=seeded)
    own = inputs.MultiModalFieldElem(output.to(model_config.dtype), inputs.MultiModalBatchedField())
    data, place = inputs.MultiModalKwargsItem({_ENCODED: own}), inputs.PlaceholderRange(0, rows)
    return inputs.MultiModalFeatureSpec(data, "audio", f"{first_token}x{rows}", place)


def embeddings(model: Any, data: Any, device: torch.device) -> torch.Tensor:
    """An image has those of drawn tokens, which have the model's scale and name their experts."""
    given = data[_ENCODED if _ENCODED in data else _CONTENT].data.to(device, non_blocking=True)
    rows: torch.Tensor = (
        given if _ENCODED in data else model.get_language_model().embed_input_ids(given)
    )
    return rows


def budget_the_encoder(most_tokens: int) -> None:
    budget = SimpleNamespace(encoder_compute_budget=most_tokens, encoder_cache_size=most_tokens)
    budget.mm_max_toks_per_item = {}
    hooks.ENCODER_BUDGET.returns(budget)


def stand_in_for_the_encoder() -> None:
    @hooks.ENCODER.around
    def encode(original: Any, runner: Any, items: list[Any]) -> list[torch.Tensor]:
        with torch.inference_mode():
            return [embeddings(runner.model, data, runner.device) for _, data in items]


def _item(content: list[int], grid: list[int]) -> Any:
    own = inputs.MultiModalFieldElem(torch.tensor(content), inputs.MultiModalBatchedField())
    return inputs.MultiModalKwargsItem({_CONTENT: own, **_grid(grid)})


def _pixels(vision: Any, grid: list[int], seed: int) -> Any:
    """A row for each patch, of three colours."""
    shape = math.prod(grid), 3 * vision.temporal_patch_size * vision.patch_size**2
    patches = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    own = inputs.MultiModalFieldElem(patches, inputs.MultiModalFlatField(slices=[slice(shape[0])]))
    return inputs.MultiModalKwargsItem({"pixel_values": own, **_grid(grid)})


def _grid(grid: list[int]) -> dict[str, Any]:
    """Of an image in a cached prefix, the scheduler passes on only what is kept on the host."""
    field = inputs.MultiModalBatchedField(keep_on_cpu=True)
    return {"image_grid_thw": inputs.MultiModalFieldElem(torch.tensor(grid), field)}
