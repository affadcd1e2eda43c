"""Stands in for the runner's sampler, so that every mode sees the same tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.request import Request
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from cgcheck.engine.drive.driven_engine import DrivenEngine
from cgcheck.engine.drive.images import audio_feature, image_features
from cgcheck.scenarios.tokens import Tokens


def new_request(
    engine: DrivenEngine, tokens: Tokens, number: int, prompt_length: int | None, max_tokens: int
) -> Any:
    core, prompt = engine.core, tokens.of[number][:prompt_length]
    # A drafter that samples must not mix up these, and they must be the same in the solo truth.
    own = {"temperature": 0.5 + prompt[0] / engine.runner.vocab_size, "seed": 1 + prompt[0]}
    samples = engine.setup.speculation.get("draft_sample_method") == "probabilistic"
    parameters = SamplingParams(
        **own if samples else {"temperature": 0},
        max_tokens=max_tokens,
        ignore_eos=True,
        detokenize=False,
    )
    model = core.vllm_config.model_config
    features = image_features(model, prompt, engine.setup.tower) if tokens.has_images else []
    weights, kind = tokens.weights[number], engine.setup.kind
    if kind.has_audio:
        features = [audio_feature(model, prompt[0], weights.audio)]
    # Requests that share a prefix begin alike, and so come in the same form.
    embedded = engine.setup.embeds_prompts and prompt[0] % 2 and not features
    return Request(
        str(number),
        None if embedded else prompt,
        None if kind.pooling else parameters,
        _pooling(engine.runner, weights.pair, len(prompt)) if kind.pooling else None,
        prompt_embeds=_embeddings(engine.runner, prompt) if embedded else None,
        mm_features=features,
        lora_request=engine.checkpoints.lora_request(weights.adapter),
        block_hasher=core.request_block_hasher,
    )


@torch.inference_mode()
def _embeddings(runner: Any, prompt: list[int]) -> torch.Tensor:
    """Those of its tokens, so that the same truths judge it."""
    rows: torch.Tensor = runner.model.embed_input_ids(torch.tensor(prompt, device=runner.device))
    return rows.cpu()


def _pooling(runner: Any, pair: int, length: int) -> Any:
    """The pooler runs outside any graph, so its first task will do."""
    types = {"compressed_token_type_ids": (pair, length)} if pair else None
    parameters = PoolingParams(task=runner.get_supported_tasks()[0], extra_kwargs=types)
    parameters.verify(runner.model_config)
    return parameters


def forced_samples(rows: Sequence[list[int]], rejected: list[int], device: torch.device) -> Any:
    """What `runner.sample` returns. It does not wait for the GPU, and neither does vLLM's."""
    width = max(1, *map(len, rows))
    padded = [row + [-1] * (width - len(row)) if row else [0] * width for row in rows]
    tokens = async_tensor_h2d(padded, device, torch.int64)
    sampled = async_tensor_h2d([len(row) for row in rows], device, torch.int32)
    refused = async_tensor_h2d(rejected, device, torch.int32)
    return SamplerOutput(tokens, None, None, sampled, refused), sampled, refused
