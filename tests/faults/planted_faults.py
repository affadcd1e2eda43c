"""Run-time patches of real vLLM, loaded as a vLLM plugin when this folder is on PYTHONPATH.

PLANTED_FAULT names the patch. `@FILE` reads the name from a file as each engine starts.
"""

import ctypes
import functools
import os
import time
from pathlib import Path

FAULTS = {}
UNLUCKY_LENGTH = 13


@functools.cache
def plant():
    name = os.environ.get("PLANTED_FAULT", "")
    if name.startswith("@"):
        name = Path(name[1:]).read_text()
    if name:
        FAULTS[name]()


def fault(patch):
    FAULTS[patch.__name__.replace("_", "-")] = patch
    return patch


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


def on_unlucky_decode(action):
    def check(metadata):
        if metadata.max_query_len == 1 and UNLUCKY_LENGTH in metadata.seq_lens.tolist():
            action()

    after_triton_build(check)


def change_triton_launch(change):
    module = triton_attn()
    original = module.unified_attention
    module.unified_attention = lambda **arguments: original(**arguments | change(arguments))


@fault
def flex_fresh_buffers():
    """vllm#36298: the block mask and its tables are new tensors at every build."""
    from vllm.v1.attention.backends import flex_attention

    fill = flex_attention.copy_to_persistent

    def fresh(buffer, values):
        fill(buffer, values)
        return values

    flex_attention.copy_to_persistent = fresh


@fault
def cloned_seq_lens():
    after_triton_build(lambda built: setattr(built, "seq_lens", built.seq_lens.clone()))


@fault
def repacked_block_table():
    """Real steps pack the rows tightly into the same buffer, and captures do not."""

    def repack(builder, built):
        table = built.block_table
        buffer = vars(builder).setdefault("own_table", table.new_zeros(1 << 18))
        width = -(-int(built.seq_lens.max()) // 16) if vars(builder).get("serving") else None
        rows = table[:, :width]
        built.block_table = buffer[: rows.numel()].view(rows.shape).copy_(rows)

    builder = triton_attn().TritonAttentionMetadataBuilder
    after(builder, "build", repack)
    original = builder.build_for_cudagraph_capture

    def for_capture(self, common):
        self.serving = False
        built = original(self, common)
        self.serving = True
        return built

    builder.build_for_cudagraph_capture = for_capture


@fault
def frozen_host_value():
    """No address moves: forward bounds the lengths by a host value, which a capture freezes."""
    change_triton_launch(lambda a: {"seqused_k": a["seqused_k"].clamp(max=a["max_seqlen_k"])})

    def as_filled(builder, built):
        built.max_seq_len = 1

    after(triton_attn().TritonAttentionMetadataBuilder, "build_for_cudagraph_capture", as_filled)


@fault
def newest_key_dropped():
    """Wrong in every mode, and by a single token: a decode does not see itself."""

    def shorten(arguments):
        lengths, decodes = arguments["seqused_k"], arguments["cu_seqlens_q"].diff() == 1
        return {"seqused_k": lengths - (decodes & (lengths > 1)).to(lengths.dtype)}

    change_triton_launch(shorten)


@fault
def scale_off_by_a_tenth():
    change_triton_launch(lambda arguments: {"softmax_scale": arguments["softmax_scale"] * 1.1})


@fault
def graphs_never_dispatched():
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    def forget(manager, _):
        manager._graphs_captured = False

    after(CudaGraphManager, "capture", forget)


@fault
def sync_in_forward():
    """vllm#40807: forward copies the query offsets to the host."""
    change_triton_launch(lambda a: {"max_seqlen_q": int(a["cu_seqlens_q"].diff().max())})


@fault
def segfault_on_one_batch():
    on_unlucky_decode(lambda: ctypes.string_at(0))


@fault
def exception_on_one_batch():
    on_unlucky_decode(lambda: [][0])


@fault
def endless_wait_on_one_batch():
    on_unlucky_decode(lambda: time.sleep(3600))


@fault
def harmless_unread_tensor():
    """A tensor that moves at every step, and that no kernel reads."""
    after_triton_build(lambda built: setattr(built, "spare", built.seq_lens.clone()))


@fault
def stale_padding_states():
    """vllm#49757: a padding row keeps the state index of the request that was there before."""
    from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder as Builder

    original = Builder._update_metadata_for_cudagraph_capture

    def update(builder, metadata):
        before = builder.state_indices_tensor_d.clone()
        built = original(builder, metadata)
        indices = built.state_indices_tensor_d
        if indices is not None and indices.data_ptr() == builder.state_indices_tensor_d.data_ptr():
            indices.copy_(indices.where(indices > 0, before[: len(indices)]))
        return built

    Builder._update_metadata_for_cudagraph_capture = update
    after(Builder, "__init__", lambda builder, _: builder.state_indices_tensor_d.zero_())


def capturing():
    import torch

    return torch.cuda.is_current_stream_capturing()


@fault
def graphs_take_one_token_a_request():
    """vllm#47144: the captured launch treats each row as a decode, so drafts see later drafts."""
    change_triton_launch(lambda a: {"causal": not capturing()})


@fault
def window_lost_in_capture():
    """vllm#45232: the window is worked out from capture-time lengths, which fit inside it."""
    change_triton_launch(lambda arguments: {"window_size": (-1, -1)} if capturing() else {})


@fault
def fresh_fp8_schedule():
    """vllm#35175: FlashMLA's tile schedule for fp8 is not copied into its fixed buffers."""
    from vllm.v1.attention.backends.mla.flashmla import FlashMLAMetadataBuilder

    def renew(builder, built):
        if builder.is_fp8_kvcache:
            schedule = built.scheduler_metadata
            schedule.tile_scheduler_metadata = schedule.tile_scheduler_metadata.clone()
            schedule.num_splits = schedule.num_splits.clone()

    after(FlashMLAMetadataBuilder, "_build_decode", renew)


@fault
def drafter_clones_seq_lens():
    """The model's own metadata is healthy."""
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    def clone(_, by_layer):
        for built in by_layer.values():
            built.seq_lens = built.seq_lens.clone()

    after(DraftModelSpeculator, "_build_attn_metadata", clone)


@fault
def cached_blocks_misplaced():
    """A request that finds a prefix in the cache gets its blocks in the wrong order."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    original = GPUModelRunner.add_requests

    def add(runner, output):
        for new in output.scheduled_new_reqs:
            if new.num_computed_tokens:
                new.block_ids = tuple(blocks[::-1] for blocks in new.block_ids)
        original(runner, output)

    GPUModelRunner.add_requests = add
