"""Gives vLLM the images of a prompt as embeddings, so that no vision encoder has to run."""

import itertools
import random
import zlib
from types import SimpleNamespace
from typing import Any

import torch
from vllm.multimodal import inputs

from cgcheck.engine.hooks import table as hooks
from cgcheck.scenarios.images import ROWS

_CONTENT = "cgcheck_tokens"


def image_features(model_config: Any, prompt: list[int]) -> list[Any]:
    """An image is a run of the last token of the vocabulary. What precedes it seeds its content."""
    placeholder, features, start, seed = model_config.get_vocab_size() - 1, [], 0, 0
    merged = getattr(getattr(model_config.hf_config, "vision_config", 0), "spatial_merge_size", 1)
    for is_image, run in itertools.groupby(prompt, placeholder.__eq__):
        size, seed = len(tokens := list(run)), zlib.crc32(repr(tokens).encode(), seed)
        if is_image:
            content = random.Random(seed).choices(range(placeholder), k=size)
            grid = [1, ROWS * merged, size // ROWS * merged]
            data = _item(content, grid)
            place = inputs.PlaceholderRange(start, size)
            features.append(inputs.MultiModalFeatureSpec(data, "image", f"{seed}@{start}", place))
        start += size
    return features


def embeddings(model: Any, data: Any, device: torch.device) -> torch.Tensor:
    """Those of drawn tokens, which have the model's scale and name their experts."""
    tokens = data[_CONTENT].data.to(device, non_blocking=True)
    rows: torch.Tensor = model.get_language_model().embed_input_ids(tokens)
    return rows


def stand_in_for_the_encoder(most_tokens: int) -> None:
    budget = SimpleNamespace(encoder_compute_budget=most_tokens, encoder_cache_size=most_tokens)
    hooks.ENCODER_BUDGET.returns(budget)

    @hooks.ENCODER.around
    def encode(original: Any, runner: Any, items: list[Any]) -> list[torch.Tensor]:
        with torch.inference_mode():
            return [embeddings(runner.model, data, runner.device) for _, data in items]


def _item(content: list[int], grid: list[int]) -> Any:
    """Of an image in a cached prefix, the scheduler passes on only what is kept on the host."""

    def element(row: list[int], on_host: bool) -> Any:
        field = inputs.MultiModalBatchedField(keep_on_cpu=on_host)
        return inputs.MultiModalFieldElem(torch.tensor(row), field)

    return inputs.MultiModalKwargsItem(
        {_CONTENT: element(content, False), "image_grid_thw": element(grid, True)}
    )
