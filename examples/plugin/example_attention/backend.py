"""Causal prompts go to PyTorch, a request at a time, and all else to vLLM's Triton kernel."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from vllm import envs
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import triton_attn


@dataclass(kw_only=True)
class ExampleMetadata(triton_attn.TritonAttentionMetadata):  # type: ignore[misc]
    offsets: list[int]
    """Where each request's tokens begin in the batch."""
    bounds: list[int]
    """No request is longer than this."""

    @property
    def is_causal(self) -> bool:
        """DFlash's draft tokens see each other, and so may the tokens of an image."""
        return self.causal is True and self.mm_prefix_range_tensor is None


class ExampleBuilder(triton_attn.TritonAttentionMetadataBuilder):  # type: ignore[misc]
    # The loop over requests runs on the host, so a graph would freeze it.
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        built = super().build(common_prefix_len, common_attn_metadata, fast_build)
        return ExampleMetadata(
            **vars(built),
            offsets=common_attn_metadata.query_start_loc_cpu.tolist(),
            bounds=common_attn_metadata.seq_lens_cpu_upper_bound.tolist(),
        )


class ExampleImpl(triton_attn.TritonAttentionImpl):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.logits_soft_cap or self.alibi_slopes is not None:
            raise NotImplementedError("EXAMPLE_ATTN has neither a soft cap nor ALiBi")

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: ExampleMetadata | None,
        output: torch.Tensor,
        **options: Any,
    ) -> Any:
        batch = attn_metadata
        # Under batch invariance, a decode must take the same kernel alone and beside a prompt.
        if (
            not batch
            or batch.max_query_len == 1
            or not batch.is_causal
            or envs.VLLM_BATCH_INVARIANT
        ):
            return super().forward(layer, query, key, value, kv_cache, batch, output, **options)
        spans = zip(batch.offsets, batch.offsets[1:], batch.bounds, strict=False)
        for request, (start, end, bound) in enumerate(spans):
            if start < end:
                blocks = batch.block_table[request, : math.ceil(bound / kv_cache.shape[2])]
                length = batch.seq_lens[request]
                output[start:end] = self._attend(query[start:end], kv_cache[blocks], length)
        return output

    def _attend(self, query: torch.Tensor, pages: torch.Tensor, length: Any) -> torch.Tensor:
        """`pages` is [block, head, token, key and value]."""
        cache = pages.transpose(0, 1).flatten(1, 2).repeat_interleave(self.num_queries_per_kv, 0)
        keys, values = cache[None].chunk(2, dim=-1)
        positions = length + torch.arange(-len(query), 0, device=query.device)
        visible = torch.arange(cache.shape[1], device=query.device) <= positions[:, None]
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            attended = torch.nn.functional.scaled_dot_product_attention(
                query.transpose(0, 1)[None], keys, values, visible, scale=self.scale
            )
        return attended[0].transpose(0, 1)


class ExampleBackend(triton_attn.TritonAttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "EXAMPLE_ATTN"

    @staticmethod
    def get_builder_cls() -> type[ExampleBuilder]:
        return ExampleBuilder

    @staticmethod
    def get_impl_cls() -> type[ExampleImpl]:
        return ExampleImpl

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False

    @classmethod
    def supports_sink(cls) -> bool:
        return False
