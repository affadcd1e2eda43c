"""Faults in what a backend writes, frees, and takes for granted of memory that is not its own."""

from .catalogue import fault
from .tools import (
    after,
    after_triton_launch,
    capturing,
    change_triton_launch,
    mamba_builder,
    triton_attn,
)


@fault("TRITON_ATTN", "stray-write")
def padding_marker_used_as_slot():
    """vllm#31186: a slot of -1 is taken for an index, which is the last slot of the cache."""
    module = triton_attn()
    original = module.triton_reshape_and_cache_flash

    def store(key, value, keys, values, slots, *args):
        original(key, value, keys, values, slots % (len(keys) * keys.shape[1]), *args)

    module.triton_reshape_and_cache_flash = store


@fault("TRITON_ATTN", "padding-leak")
def scale_taken_over_padding_rows():
    """vllm#37442: the output is scaled by its largest value, that of unwritten rows included."""

    def spoil(arguments):
        scale = arguments["out"].abs().amax()
        arguments["out"].mul_(scale / scale)

    after_triton_launch(spoil)


@fault("TRITON_ATTN", "padding-leak")
def queries_scaled_per_tensor():
    """vllm#38359: padding rows take part in the scale that the real queries are rounded to."""

    def rounded(arguments):
        step = arguments["q"].abs().amax().clamp(min=1) / 30000
        return {"q": (arguments["q"] / step).round() * step}

    change_triton_launch(rounded)


@fault("TRITON_ATTN", "padding-leak")
def masked_entries_not_quite_zero():
    """vllm#57156: the null block is read under a mask, which lets a trace of it through."""

    def spoil(arguments):
        arguments["out"].add_(arguments["v"][0, 0, 0], alpha=1e-3)

    after_triton_launch(spoil)


@fault("MAMBA2", "padding-leak", engine="mamba/FULL_AND_PIECEWISE")
def new_request_keeps_old_state():
    """vllm#42430: a prompt without a context is built as if it had earlier state."""

    def mark(_, built):
        if built.has_initial_states_p is not None:
            built.has_initial_states_p.fill_(True)

    after(mamba_builder(), "_compute_common_metadata", mark)


@fault("TRITON_ATTN", "dangling-pointer")
def workspace_grows_after_capture():
    """vllm#55336: nothing locks the workspace, so a longer context frees what the graphs use."""
    from vllm.v1.worker import workspace

    captured = []
    workspace.WorkspaceManager.lock = lambda manager: captured.append(True)

    def through_workspace(arguments):
        queries, manager = arguments["q"], workspace.current_workspace_manager()
        long = captured and not capturing() and int(arguments["seqused_k"].max()) > 200
        rows = max(len(queries), 16384 if long else 8192)
        (scratch,) = manager.get_simultaneous(((rows, *queries.shape[1:]), queries.dtype))
        return {"q": scratch[: len(queries)].copy_(queries)}

    change_triton_launch(through_workspace)


@fault("FLASH_ATTN", "output-mismatch", engine="served")
def pinned_buffer_rewritten():
    """vllm#32799: every step uploads its query offsets from the same pinned buffer."""
    import torch
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder as Builder

    original = Builder.build
    pinned = []

    def build(builder, common_prefix_len, common_attn_metadata, *args, **kwargs):
        offsets = common_attn_metadata.query_start_loc_cpu
        pinned[:] = pinned or [torch.zeros(4096, dtype=offsets.dtype, pin_memory=True)]
        staged = pinned[0][: len(offsets)].copy_(offsets)
        common_attn_metadata.query_start_loc.copy_(staged, non_blocking=True)
        return original(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)

    Builder.build = build


@fault("TRITON_ATTN", "padding-leak")
def cache_write_depends_on_padding():
    """Padding rows nudge a value once attention has read it, so the step's own rows are right."""

    def spoil(arguments):
        queries, values = arguments["q"][:, 0, 0], arguments["v"]
        padding = queries.float().new_ones(len(queries)).cumsum(0) > arguments["cu_seqlens_q"][-1]
        nudge = (queries.nan_to_num(0, 0, 0) * padding).sum().tanh() / 50
        last, size = (arguments["seqused_k"][:1].long() - 1).clamp(min=0), values.shape[1]
        block = arguments["block_table"][0].index_select(0, last // size).long()
        if values.element_size() > 1:
            values[block, last % size] *= 1 + nudge

    after_triton_launch(spoil)
