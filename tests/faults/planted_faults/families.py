"""Faults in the backends and layers that a model or its cache type brings."""

from .catalogue import fault
from .tools import after


@fault("TURBOQUANT", "moved-pointer", engine="turboquant/FULL_AND_PIECEWISE")
def turboquant_clones_seq_lens():
    from vllm.v1.attention.backends.turboquant_attn import TurboQuantMetadataBuilder

    def clone(builder, built):
        built.seq_lens = built.seq_lens.clone()

    after(TurboQuantMetadataBuilder, "build", clone)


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
