"""Ways to get at vLLM. Each imports it only when it is used."""

import functools


def after(owner, name, change):
    """`change(self, result)` runs after each call of the method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        change(self, result)
        return result

    setattr(owner, name, patched)


def triton_attn():
    from vllm.v1.attention.backends import triton_attn

    return triton_attn


def after_triton_build(change):
    after(triton_attn().TritonAttentionMetadataBuilder, "build", lambda _, built: change(built))


def keep_own_lengths():
    """Each build copies `seq_lens` into a fixed buffer of the builder's."""

    def copy(builder, built):
        built.given_lengths = lengths = built.seq_lens
        buffer = vars(builder).setdefault("own_lengths", lengths.new_zeros(4096))
        built.seq_lens = buffer[: len(lengths)].copy_(lengths)

    after(triton_attn().TritonAttentionMetadataBuilder, "build", copy)


def change_triton_launch(change):
    module = triton_attn()
    original = module.unified_attention
    module.unified_attention = lambda **arguments: original(**arguments | change(arguments))


def after_triton_launch(action):
    module = triton_attn()
    original = module.unified_attention

    def attend(**arguments):
        original(**arguments)
        action(arguments)

    module.unified_attention = attend


def capturing():
    import torch

    return torch.cuda.is_current_stream_capturing()


def model_runner():
    from vllm.v1.worker.gpu import model_runner

    return model_runner


def block_tables():
    from vllm.v1.worker.gpu.block_table import BlockTables

    return BlockTables


def mamba_builder():
    from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder

    return BaseMambaAttentionMetadataBuilder


def choose_backend(path):
    from vllm.platforms import current_platform

    type(current_platform).get_attn_backend_cls = classmethod(lambda *args, **kwargs: path)
