"""Faults in metadata builders."""

from .catalogue import fault, patch
from .tools import after, after_triton_build, mamba_builder, model_runner, triton_attn


@fault("FLEX_ATTENTION", "moved-pointer")
def flex_fresh_buffers():
    """vllm#36298: the block mask and its tables are new tensors at every build."""
    from vllm.v1.attention.backends import flex_attention

    fill = flex_attention.copy_to_persistent

    def fresh(buffer, values):
        fill(buffer, values)
        return values

    flex_attention.copy_to_persistent = fresh


@fault("TRITON_ATTN", "moved-pointer")
def cloned_seq_lens():
    after_triton_build(lambda built: setattr(built, "seq_lens", built.seq_lens.clone()))


@fault("TRITON_ATTN", "changed-layout")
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


@fault("TRITON_ATTN", "stale-contents")
def buffer_partly_refilled():
    """vllm#39809: a fixed buffer has too few columns refilled for some graph sizes."""

    def refill(builder, built):
        table = built.block_table
        buffer = vars(builder).setdefault("own_table", table.new_zeros(512, table.shape[1]))
        width = 1 if built.max_query_len == 1 and len(table) in (2, 4) else None
        buffer[: len(table), :width] = table[:, :width]
        built.block_table = buffer[: len(table)]

    after(triton_attn().TritonAttentionMetadataBuilder, "build", refill)


@fault("MAMBA2", "stray-write", engine="mamba/FULL_AND_PIECEWISE")
def stale_padding_states():
    """vllm#49757: a padding row keeps the state index of the request that was there before."""
    Builder = mamba_builder()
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


@fault("FLASHMLA", "moved-pointer", engine="mla-fp8")
def fresh_fp8_schedule():
    """vllm#35175: FlashMLA's tile schedule for fp8 is not copied into its fixed buffers."""
    from vllm.v1.attention.backends.mla.flashmla import FlashMLAMetadataBuilder

    def renew(builder, built):
        if builder.is_fp8_kvcache:
            schedule = built.scheduler_metadata
            schedule.tile_scheduler_metadata = schedule.tile_scheduler_metadata.clone()
            schedule.num_splits = schedule.num_splits.clone()

    after(FlashMLAMetadataBuilder, "_build_decode", renew)


@fault("TRITON_ATTN", "moved-pointer", engine="drafter")
def drafter_clones_seq_lens():
    """The model's own metadata is healthy."""
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    def clone(_, by_layer):
        for built in by_layer.values():
            built.seq_lens = built.seq_lens.clone()

    after(DraftModelSpeculator, "_build_attn_metadata", clone)


@fault("FLEX_ATTENTION", "capture-failed", hazard=True)
def flex_recompiles_in_capture():
    """vllm#36298: the warm-up has another max_seq_len than the capture."""
    from vllm.v1.attention.backends.flex_attention import FlexAttentionMetadataBuilder as Builder

    original = Builder.build_for_cudagraph_capture

    def build(builder, common):
        builder.warming_up = not vars(builder).get("warming_up")
        return original(builder, common) if builder.warming_up else builder.build(0, common)

    Builder.build_for_cudagraph_capture = build


@fault("FLASHMLA", "output-mismatch", engine="mla/FULL_AND_PIECEWISE")
def schedule_kept_from_warm_up():
    """vllm#42444: the warm-up has planned the tiles, so the graph never plans them again."""
    from vllm.v1.attention.backends.mla.flashmla import FlashMLAMetadataBuilder as Builder

    def share(builder, built):
        if not builder.is_fp8_kvcache:
            plans, decode = vars(builder).setdefault("plans", {}), built.decode
            shape = built.num_decodes, built.num_decode_tokens
            decode.scheduler_metadata = plans.setdefault(shape, decode.scheduler_metadata)

    after(Builder, "build_for_cudagraph_capture", share)


@fault("FLASHINFER", "reference-mismatch", engine="wrappers/FULL_AND_PIECEWISE")
def last_page_lengths_not_refilled():
    """The decode wrappers' fixed buffer is not refilled for a step that has only decodes."""
    from vllm.v1.attention.backends.flashinfer import FlashInferMetadataBuilder as Builder

    original = Builder.build

    def build(builder, *args, **kwargs):
        lengths = builder.paged_kv_last_page_len.gpu
        before = lengths.clone()
        built = original(builder, *args, **kwargs)
        if not built.num_prefills:
            lengths.copy_(before.clamp(min=1))
        return built

    Builder.build = build


@fault("MAMBA2", "moved-pointer", engine="mamba/FULL_AND_PIECEWISE")
def later_groups_skip_their_buffers():
    """vllm#34865: a cache group that reuses another's metadata does not refill its own buffer."""
    original = mamba_builder().update_block_table

    def update(builder, *args, **kwargs):
        builder._update_metadata_for_cudagraph_capture = lambda metadata: metadata
        try:
            return original(builder, *args, **kwargs)
        finally:
            del builder._update_metadata_for_cudagraph_capture

    def once_captured(*_):
        mamba_builder().update_block_table = update

    after(model_runner().GPUModelRunner, "capture_model", once_captured)


@patch
def breakpoint_in_the_builder():
    """Once, in the step whose second request has nine tokens."""
    waiting = [True]

    def stop(built):
        if built.seq_lens.tolist() == [6, 9] and waiting and waiting.pop():
            print("the builder is here")
            breakpoint()
            assert built

    after_triton_build(stop)
