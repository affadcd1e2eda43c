"""Faults that only an engine with a server's own settings meets."""

from .catalogue import fault
from .tools import after, after_triton_build, mamba_builder


@fault("MAMBA2", "stray-write", engine="mamba-defaults/FULL_AND_PIECEWISE")
def padding_rows_advance_a_cached_state():
    """Under prefix caching they keep the state of the request that last had their row.

    That request has left or sits out, so no output of the step changes.
    """

    def keep(builder, built):
        if builder.vllm_config.cache_config.enable_prefix_caching and not built.num_prefills:
            indices, buffer = built.state_indices_tensor_d, builder.state_indices_tensor_d
            stale = vars(builder).setdefault("stale", buffer.new_zeros(buffer.shape))[
                : len(indices)
            ]
            in_use = (stale.view(-1, 1) == indices.view(1, -1)).any(-1).view_as(stale)
            stale.copy_(indices.copy_(stale.where((indices == 0) & ~in_use, indices)))

    after(mamba_builder(), "_update_metadata_for_cudagraph_capture", keep)


@fault("FLASHMLA_SPARSE_DSV4", "changed-layout", engine="compressed-defaults/FULL_AND_PIECEWISE")
def selected_keys_are_packed_to_the_batch_s_width():
    """Up to a max_model_len of 16,384 there is only one width."""
    from vllm.models.deepseek_v4 import sparse_mla

    original = sparse_mla.build_c128a_topk_metadata

    def build(*args, max_compressed_tokens):
        *inputs, decodes, lengths, prefills = args
        packed = decodes.view(-1)[: len(decodes) * max_compressed_tokens].view(len(decodes), -1)
        return original(*inputs, packed, lengths, prefills, max_compressed_tokens)

    sparse_mla.build_c128a_topk_metadata = build


@fault("FLEX_ATTENTION", "crash", engine="llama/PIECEWISE")
def flex_s_shapes_follow_the_batch():
    """Each new batch then compiles a variant of its kernel, up to torch.compile's limit."""
    import torch
    from vllm.v1.attention.backends import flex_attention

    flex_attention.flex_attention_compiled = torch.compile(
        flex_attention.flex_attention, fullgraph=True, dynamic=False
    )


@fault("TRITON_ATTN", "crash", engine="llama/PIECEWISE")
def builder_compiles_a_variant_for_each_batch():
    """A helper of the builder is compiled for static shapes, and gets the batch's lengths."""
    import torch

    torch._dynamo.config.recompile_limit = 12
    helper = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True, dynamic=False)
    after_triton_build(lambda built: helper(built.seq_lens))
