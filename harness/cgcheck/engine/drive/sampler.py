"""Stands in for the runner's sampler, so that every mode sees the same tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.request import Request
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from cgcheck.engine.drive.driven_engine import DrivenEngine
from cgcheck.engine.drive.images import image_features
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
    features = image_features(core.vllm_config.model_config, prompt) if tokens.has_images else []
    return Request(
        str(number),
        prompt,
        parameters,
        None,
        mm_features=features,
        lora_request=engine.checkpoints.lora_request(tokens.weights[number].adapter),
        block_hasher=core.request_block_hasher,
    )


def forced_samples(rows: Sequence[list[int]], rejected: list[int], device: torch.device) -> Any:
    """What `runner.sample` returns. It does not wait for the GPU, and neither does vLLM's."""
    width = max(1, *map(len, rows))
    padded = [row + [-1] * (width - len(row)) if row else [0] * width for row in rows]
    tokens = async_tensor_h2d(padded, device, torch.int64)
    sampled = async_tensor_h2d([len(row) for row in rows], device, torch.int32)
    refused = async_tensor_h2d(rejected, device, torch.int32)
    return SamplerOutput(tokens, None, None, sampled, refused), sampled, refused
