"""Fixed buffers that keep an earlier step's contents."""

import importlib

from .catalogue import fault
from .tools import after, block_tables, mamba_builder

_BACKENDS = "vllm.v1.attention.backends."


def _refilled_for_a_new_shape(builder_class, owner_of, name):
    """A copy of that field, in a buffer that is refilled only if the batch's shape changes."""

    def keep(builder, built):
        if (owner := owner_of(built)) is None or (values := getattr(owner, name)) is None:
            return
        buffer = vars(builder).setdefault("own_buffer", values.new_zeros(512, *values.shape[1:]))
        if vars(builder).get("last_shape") != (shape := (len(values), built.num_actual_tokens)):
            buffer[: len(values)] = values
        builder.last_shape = shape
        setattr(owner, name, buffer[: len(values)])

    after(builder_class, "build", keep)


def _builder(module, name):
    return getattr(importlib.import_module(_BACKENDS + module), name)


@fault("TRITON_ATTN", "stale-contents")
def block_table_refilled_for_a_new_shape():
    builder = _builder("triton_attn", "TritonAttentionMetadataBuilder")
    _refilled_for_a_new_shape(builder, lambda built: built, "block_table")


@fault("FLASH_ATTN", "stale-contents")
def lengths_refilled_for_a_new_shape():
    builder = _builder("flash_attn", "FlashAttentionMetadataBuilder")
    _refilled_for_a_new_shape(builder, lambda built: built, "seq_lens")


@fault("FLASH_ATTN_MLA", "stale-contents", engine="mla/FULL_AND_PIECEWISE")
def latent_block_table_refilled_for_a_new_shape():
    builder = _builder("mla.flashattn_mla", "FlashAttnMLAMetadataBuilder")
    _refilled_for_a_new_shape(builder, lambda built: built.decode, "block_table")


@fault("MAMBA2", "stale-contents", engine="mamba/FULL_AND_PIECEWISE")
def state_indices_refilled_for_a_new_shape():
    """No field of vLLM's common metadata has these values, so only a new builder knows them."""
    Builder = mamba_builder()
    original = Builder._update_metadata_for_cudagraph_capture

    def update(builder, metadata):
        before = builder.state_indices_tensor_d.clone()
        built = original(builder, metadata)
        if vars(builder).get("last_shape") == (shape := (built.num_decodes, built.num_prefills)):
            builder.state_indices_tensor_d.copy_(before)
        builder.last_shape = shape
        return built

    Builder._update_metadata_for_cudagraph_capture = update


@fault("TRITON_ATTN", "stale-contents")
def runner_gathers_tables_for_a_new_shape():
    original = block_tables().gather_block_tables

    def gather(tables, idx_mapping, *args, **kwargs):
        before = [table.clone() for table in tables.input_block_tables]
        gathered = original(tables, idx_mapping, *args, **kwargs)
        if vars(tables).get("last_count") == len(idx_mapping):
            for table, old in zip(tables.input_block_tables, before, strict=True):
                table.copy_(old)
        tables.last_count = len(idx_mapping)
        return gathered

    block_tables().gather_block_tables = gather
