"""Emulation cannot run an fp8 cache, so these ask about vLLM's own specs of one."""

import pytest
import torch
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from cgcheck.engine.models.cache_precision import cache_precision

E4M3 = torch.float8_e4m3fn


def spec(kind, dtype, size=128, **more):
    return kind(block_size=64, num_kv_heads=1, head_size=size, dtype=dtype, **more)


@pytest.mark.parametrize(
    ("specs", "name", "rounded_to", "packed"),
    [
        ([], "auto", None, False),
        ([spec(AttentionSpec, torch.bfloat16)], "auto", None, False),
        ([spec(MLAAttentionSpec, torch.bfloat16, 576)], "auto", None, False),
        ([spec(AttentionSpec, torch.float16)], "float16", torch.float16, False),
        ([spec(AttentionSpec, torch.uint8)], "fp8", E4M3, False),
        ([spec(AttentionSpec, torch.uint8)], "fp8_e5m2", torch.float8_e5m2, False),
        ([spec(MLAAttentionSpec, torch.uint8, 576)], "fp8", E4M3, False),
        (
            [spec(MLAAttentionSpec, torch.uint8, 576, state_content_bytes=656)],
            "fp8_ds_mla",
            E4M3,
            True,
        ),
        (
            [spec(MLAAttentionSpec, torch.bfloat16), spec(MLAAttentionSpec, torch.uint8)],
            "auto",
            E4M3,
            True,
        ),
    ],
)
def test_only_a_cache_of_plain_floats_is_left_to_the_reference_alone(
    specs, name, rounded_to, packed
):
    assert cache_precision(specs, name, torch.bfloat16)[1:] == (rounded_to, packed)
