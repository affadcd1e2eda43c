"""Changes that look like faults, and that the gate must pass."""

from .catalogue import harmless
from .tools import (
    after_triton_build,
    capturing,
    change_triton_launch,
    keep_own_lengths,
    triton_attn,
)


def round_differently(change):
    """Not under VLLM_BATCH_INVARIANT, where other bits are a fault, nor on queries in fp8."""
    from vllm import envs

    def where_harmless(arguments):
        harmful = envs.VLLM_BATCH_INVARIANT or arguments["q"].element_size() == 1
        return {} if harmful else change(arguments)

    change_triton_launch(where_harmless)


@harmless("TRITON_ATTN")
def harmless_unread_tensor():
    """A tensor that moves at every step, and that no kernel reads."""
    after_triton_build(lambda built: setattr(built, "spare", built.seq_lens.clone()))


@harmless("TRITON_ATTN")
def harmless_own_buffer():
    """The builder copies the lengths into a fixed buffer of its own, also for each later draft."""

    def copy_again(_, built):
        built.seq_lens.copy_(built.given_lengths)

    keep_own_lengths()
    triton_attn().TritonAttentionMetadataBuilder.update_draft_decode_metadata = copy_again


@harmless("TRITON_ATTN")
def harmless_clone_in_forward():
    """The copy is part of the graph, so each replay makes it again."""
    change_triton_launch(lambda arguments: {"seqused_k": arguments["seqused_k"].clone()})


@harmless("TRITON_ATTN")
def harmless_new_view():
    """Another tensor object over the same memory."""
    after_triton_build(lambda built: setattr(built, "block_table", built.block_table[:, :]))


@harmless("TRITON_ATTN")
def harmless_changing_scalar():
    """A host value that differs at every step, and that no launch depends on."""
    after_triton_build(
        lambda built: setattr(built, "total", built.max_seq_len + built.num_actual_tokens)
    )


@harmless("TRITON_ATTN")
def harmless_frozen_scalar():
    """The graph keeps a bound that a fresh capture would set lower, and rounds differently."""

    def split(arguments):
        factor = 3.0 if arguments["max_seqlen_k"] > 200 else 1.0
        return {"q": arguments["q"] * factor, "softmax_scale": arguments["softmax_scale"] / factor}

    round_differently(split)


@harmless("TRITON_ATTN")
def harmless_frozen_aten_scalar():
    """The same, with scalars that only ATen's kernels get."""

    def detour(arguments):
        factor = 3.0 if arguments["max_seqlen_k"] > 200 else 2.0
        return {"q": arguments["q"] * factor / factor}

    round_differently(detour)


@harmless("TRITON_ATTN")
def harmless_other_kernel_in_capture():
    """Captures round differently from eager steps, on purpose."""

    def split(arguments):
        return {"q": arguments["q"] * 3, "softmax_scale": arguments["softmax_scale"] / 3}

    round_differently(lambda arguments: split(arguments) if capturing() else {})
