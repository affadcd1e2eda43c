"""Faults in adapters, adaptive verification, pauses, batch invariance and cached state."""

import copy

from .catalogue import fault
from .tools import after, capturing, change_triton_launch, model_runner, triton_attn


@fault("TRITON_ATTN", "output-mismatch", engine="lora/FULL_AND_PIECEWISE")
def graphs_have_room_for_one_adapter_less():
    """Requests without an adapter take a place too."""
    module = model_runner()
    original = module.get_num_active_loras_for_dispatch
    module.get_num_active_loras_for_dispatch = lambda *args: max(0, original(*args) - 1)


@fault("TRITON_ATTN", "moved-pointer", engine="lora/FULL_AND_PIECEWISE")
def adapter_ids_in_a_fresh_tensor():
    from vllm.lora.ops.triton_ops import LoRAKernelMeta

    def clone(meta, _):
        meta.active_lora_ids = meta.active_lora_ids.clone()

    after(LoRAKernelMeta, "prepare_tensors", clone)


@fault("TRITON_ATTN", "reference-mismatch", engine="lora/FULL_AND_PIECEWISE")
def attention_s_output_skips_its_adapter():
    """In every mode, and in one of a layer's seven projections."""
    from vllm.lora.model_manager import LoRAModelManager

    def clear(manager, _):
        for name, module in manager.modules.items():
            for weight in module.lora_b_stacked if name.endswith("o_proj") else ():
                weight.zero_()

    after(LoRAModelManager, "activate_adapter", clear)


def build_from_the_host(field, source):
    """Into a fixed buffer, as a careful author would."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    def trusting(original):
        def build(self, common_prefix_len, common_attn_metadata, *args, **kwargs):
            common = copy.copy(common_attn_metadata)
            seats = self.vllm_config.scheduler_config.max_num_seqs
            new = getattr(common, field).new_zeros(1 + seats)
            room, values = vars(self).setdefault("room", new), getattr(common, source)
            setattr(common, field, room[: len(values)].copy_(values))
            return original(self, common_prefix_len, common, *args, **kwargs)

        return build

    for builder in (triton_attn().TritonAttentionMetadataBuilder, FlashAttentionMetadataBuilder):
        builder.build = trusting(builder.build)


@fault("FLASH_ATTN", "reference-mismatch", engine="adaptive/FULL_AND_PIECEWISE")
def builder_trusts_the_host_s_query_lengths():
    """Under adaptive verification, only their sum is right."""
    build_from_the_host("query_start_loc", "query_start_loc_cpu")


@fault("TRITON_ATTN", "reference-mismatch", engine="eagle3-served/FULL_AND_PIECEWISE")
def builder_trusts_the_host_s_sequence_lengths():
    """With a step in flight, they count the drafts that it rejects."""
    build_from_the_host("seq_lens", "seq_lens_cpu_upper_bound")


def worker():
    from vllm.v1.worker.gpu_worker import Worker

    return Worker


@fault("TRITON_ATTN", "moved-pointer", engine="sleep/FULL_AND_PIECEWISE")
def waking_makes_new_input_buffers():
    """Like vllm#55013, a graph goes wrong at its first replay after a sleep."""

    def renew(woken, _):
        buffers = woken.model_runner.input_buffers
        buffers.seq_lens = buffers.seq_lens.clone()

    after(worker(), "wake_up", renew)


@fault("TRITON_ATTN", "output-mismatch", engine="sleep/FULL_AND_PIECEWISE")
def reload_leaves_graphs_an_old_weight():
    """The old one stays alive, so no address gives it away."""
    runner, old = model_runner().GPUModelRunner, []
    original = runner.reload_weights

    def reload(self, *args, **kwargs):
        weight = next(w for name, w in self.model.named_parameters() if "down_proj" in name)
        old.append(weight.data)
        weight.data = weight.data.clone()
        original(self, *args, **kwargs)

    runner.reload_weights = reload


@fault("TRITON_ATTN", "output-mismatch", engine="invariant/FULL_AND_PIECEWISE")
def scale_follows_the_batch():
    """By less than any tolerance."""

    def nudge(arguments):
        wide = len(arguments["seqused_k"]) > 1
        return {"softmax_scale": arguments["softmax_scale"] * (1 + 1e-3 * wide)}

    change_triton_launch(nudge)


@fault("MAMBA2", "reference-mismatch", engine="mamba-served/FULL_AND_PIECEWISE")
def state_stays_behind_in_its_cached_block():
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    MambaHybridModelState.preprocess_state = lambda *args, **kwargs: None


@fault("FLASH_ATTN_MLA", "output-mismatch", engine="mla-defaults/FULL_AND_PIECEWISE")
def latent_builder_rewrites_a_pinned_buffer():
    """Like vllm#32799. It needs steps in flight, which the gate has for MLA on no other setup."""
    import torch
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    original, pinned = MLACommonMetadataBuilder.build, []

    def build(builder, common_prefix_len, common_attn_metadata, *args, **kwargs):
        lengths = common_attn_metadata.seq_lens_cpu_upper_bound
        pinned[:] = pinned or [torch.zeros(4096, dtype=torch.int32, pin_memory=True)]
        staged = pinned[0][: len(lengths)].copy_(lengths)
        common_attn_metadata.seq_lens.copy_(staged, non_blocking=True)
        return original(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)

    MLACommonMetadataBuilder.build = build


@fault("TRITON_ATTN", "output-mismatch", engine="fused-quant/FULL")
def graph_quantizes_attention_s_output_with_another_scale():
    def double(arguments):
        scale = arguments["output_scale"]
        return {"output_scale": 2 * scale} if scale is not None and capturing() else {}

    change_triton_launch(double)
