"""Faults in the backends and layers that a model or its cache type brings."""

from .catalogue import fault, patch
from .tools import after, capturing


def clone_after_build(builder, field, part=None):
    def clone(_, built):
        owner = getattr(built, part) if part else built
        if getattr(owner, field, None) is not None:
            setattr(owner, field, getattr(owner, field).clone())

    after(builder, "build", clone)


@fault("TURBOQUANT", "moved-pointer", engine="turboquant/FULL_AND_PIECEWISE")
def turboquant_clones_seq_lens():
    from vllm.v1.attention.backends.turboquant_attn import TurboQuantMetadataBuilder

    clone_after_build(TurboQuantMetadataBuilder, "seq_lens")


@fault("LINEAR", "moved-pointer", engine="linear/FULL_AND_PIECEWISE")
def linear_clones_state_indices():
    from vllm.v1.attention.backends.linear_attn import BailingLinearAttentionMetadataBuilder

    def clone(builder, built):
        for name, value in vars(built).items():
            if name.startswith("state_indices") and value is not None:
                setattr(built, name, value.clone())

    after(BailingLinearAttentionMetadataBuilder, "build", clone)


@fault("TRITON_ATTN", "reference-mismatch", engine="chunked")
def chunks_twice_as_long():
    from vllm.model_executor.layers.attention import chunked_local_attention as module

    original = module.make_local_attention_virtual_batches
    module.make_local_attention_virtual_batches = lambda size, *rest: original(2 * size, *rest)


@fault("TRITON_ATTN_DIFFKV", "moved-pointer", engine="diffkv/FULL_AND_PIECEWISE")
def diffkv_clones_the_block_table():
    from vllm.v1.attention.backends.triton_attn_diffkv import TritonAttentionDiffKVMetadataBuilder

    clone_after_build(TritonAttentionDiffKVMetadataBuilder, "block_table")


@fault("TRITON_ATTN", "stray-write", engine="int8/FULL_AND_PIECEWISE")
def int8_cache_is_not_written_under_a_graph():
    from vllm.v1.attention.backends import triton_attn as module

    original = module.triton_reshape_and_cache_flash_per_token_head_quant
    module.triton_reshape_and_cache_flash_per_token_head_quant = lambda *args, **kwargs: (
        None if capturing() else original(*args, **kwargs)
    )


@fault("GDN_ATTN", "moved-pointer", engine="kda/FULL_AND_PIECEWISE")
def kda_clones_state_indices():
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

    clone_after_build(GDNAttentionMetadataBuilder, "non_spec_state_indices_tensor")


@fault("FLASHMLA_SPARSE", "moved-pointer", engine="sparse/FULL_AND_PIECEWISE")
def indexer_clones_seq_lens():
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder

    clone_after_build(DeepseekV32IndexerMetadataBuilder, "seq_lens", "decode")


@fault("FLASH_ATTN_MLA_SPARSE", "reference-mismatch", engine="sparse/FULL_AND_PIECEWISE")
def indexer_scores_the_first_block_over_and_over():
    """In every mode, and it matters only once there are more keys than are selected."""
    import torch
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder

    def repeat(builder, built):
        if built.decode:
            table = built.decode.block_table
            seats = builder.vllm_config.scheduler_config.max_num_seqs
            room = vars(builder).setdefault("firsts", torch.zeros(seats, table.shape[1]).to(table))
            built.decode.block_table = room[: len(table)].copy_(table[:, :1])

    after(DeepseekV32IndexerMetadataBuilder, "build", repeat)


@fault("FLASHMLA_SPARSE_DSV4", "stray-write", engine="compressed/FULL_AND_PIECEWISE")
def indexer_writes_the_neighbouring_slot():
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder

    def swap(_, built):
        built.slot_mapping.bitwise_xor_(built.slot_mapping >= 0)

    after(DeepseekV32IndexerMetadataBuilder, "build", swap)


@fault("FLASHMLA_SPARSE_DSV4", "stray-write", engine="compressed/FULL_AND_PIECEWISE")
def compressor_is_skipped_at_capture():
    """No request of a capture ends a group of 128 tokens."""
    from vllm.models.deepseek_v4.compressor import DeepseekCompressor

    original = DeepseekCompressor._compress_norm_rope_store
    DeepseekCompressor._compress_norm_rope_store = lambda self, *args: (
        None if capturing() and self.compress_ratio == 128 else original(self, *args)
    )


@fault("MINIMAX_M3_SPARSE", "moved-pointer", engine="minimax/FULL_AND_PIECEWISE")
def minimax_clones_seq_lens():
    from vllm.models.minimax_m3.common.sparse_attention import MiniMaxM3SparseMetadataBuilder

    clone_after_build(MiniMaxM3SparseMetadataBuilder, "seq_lens", "decode")


@fault("STEP5_DSA", "moved-pointer", engine="step5/FULL_AND_PIECEWISE")
def step5_clones_its_ring_s_rows():
    from vllm.models.step5.common.csa_tail_ring import Step5CSATailRingMetadataBuilder

    clone_after_build(Step5CSATailRingMetadataBuilder, "base")


def lose_the_state_of_chunks(lost):
    """`lost` says of each prefill, by where it starts, whether it begins without its state."""
    from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionMetadataBuilder

    def lose(_, built):
        if built.num_prefills:
            starts = built.seq_lens[-built.num_prefills :] - built.query_start_loc_p.diff()
            built.has_initial_states_p &= ~lost(starts)

    after(ShortConvAttentionMetadataBuilder, "build", lose)


@patch
def chunks_inside_a_block_lose_their_state():
    lose_the_state_of_chunks(lambda starts: starts % 16 > 0)


@patch
def all_chunks_lose_their_state():
    lose_the_state_of_chunks(lambda starts: starts > 0)
