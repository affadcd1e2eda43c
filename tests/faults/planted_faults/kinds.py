"""Faults in other kinds of model, and in other ways to serve."""

import contextlib
import functools
from unittest import mock

from .catalogue import fault
from .tools import after, capturing, model_runner


def encoder_decoder_state():
    from vllm.v1.worker.gpu.model_states.encoder_decoder import EncoderDecoderModelState

    return EncoderDecoderModelState


@fault("TRITON_ATTN", "reference-mismatch", engine="pooling")
def pooled_chunks_start_over():
    """A pooling step has no sampler, so it has a way of its own to count the computed tokens."""
    model_runner().GPUModelRunner.postprocess_num_computed_tokens = lambda *_: None


@fault("TRITON_ATTN", "output-mismatch", engine="encoder")
def encoder_takes_padding_for_the_last_prompt():
    from vllm.v1.worker.gpu.model_states.encoder_only import EncoderOnlyModelState as State

    original = State._build_encoder_attn_metadata

    def build(state, batch, *args):
        by_layer, padding = original(state, batch, *args), batch.num_tokens_after_padding
        own = next(iter(by_layer.values()))
        own.seq_lens, own.query_start_loc = own.seq_lens.clone(), own.query_start_loc.clone()
        own.seq_lens[batch.num_reqs - 1] += padding - batch.num_tokens
        own.query_start_loc[batch.num_reqs :] = own.num_actual_tokens = padding
        own.max_query_len = padding
        return by_layer

    State._build_encoder_attn_metadata = build


@fault("TRITON_ATTN", "moved-pointer", engine="whisper")
def audio_lengths_in_a_new_tensor():
    kept = []

    def move(state, by_group):
        by_group.update({n: (own.clone(), on_host) for n, (own, on_host) in by_group.items()})
        kept.append(dict(by_group))

    after(encoder_decoder_state(), "_get_encoder_seq_lens", move)


@fault("TRITON_ATTN", "stray-write", engine="whisper")
def decodes_write_the_cached_audio():
    from vllm.model_executor.layers.attention import CrossAttention

    def spoil(runner, _):
        state = runner.execute_model_state
        layers = runner.compilation_config.static_forward_context.items()
        name, layer = next(each for each in layers if isinstance(each[1], CrossAttention))
        if state and state.attn_metadata and state.input_batch.num_computed_tokens_np[0]:
            layer.kv_cache[state.attn_metadata[name].block_table[0, 0]] *= 1.001

    after(model_runner().GPUModelRunner, "execute_model", spoil)


@fault("TRITON_ATTN", "output-mismatch", engine="tower-compiled")
def tower_graphs_keep_the_image_bounds_of_their_capture():
    from vllm.v1.worker.encoder_cudagraph import EncoderCudaGraphManager as Manager

    original = Manager._get_padding_logic
    Manager._get_padding_logic = staticmethod(
        lambda config, key: (lambda *_: None) if key == "cu_seqlens" else original(config, key)
    )


@fault("TRITON_ATTN", "output-mismatch", engine="tower-compiled")
def deepstack_features_in_new_buffers():
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration as Model

    original = Model._set_deepstack_input_embeds

    def set_features(model, features):
        model.deepstack_input_embeds = [each.clone() for each in model.deepstack_input_embeds]
        original(model, features)

    Model._set_deepstack_input_embeds = set_features


@fault("TRITON_ATTN", "output-mismatch", engine="pp2/FULL_AND_PIECEWISE")
def second_stage_receives_into_new_buffers():
    def move(runner, _):
        if not runner.is_first_pp_rank:
            runner.kept = dict(tensors := runner.intermediate_tensors.tensors)
            tensors.update({name: each.clone() for name, each in tensors.items()})

    after(model_runner().GPUModelRunner, "capture_model", move)


@fault("TRITON_ATTN", "reference-mismatch", engine="prompt-embeds")
def embedded_prompts_end_one_token_early():
    from vllm.v1.worker.gpu.model_states.prompt_embeds import PromptEmbedsState

    original = PromptEmbedsState.add_request

    def add(state, index, request):
        original(state, index, request)
        state.embeds_lens.np[index] -= state.embeds_lens.np[index] > 0

    PromptEmbedsState.add_request = add


@fault("TRITON_ATTN", "reference-mismatch", engine="fast-prefill-compiled")
def fast_prefill_takes_its_rows_in_another_order():
    from vllm.v1.worker.gpu.attn_utils import FastPrefillHelper

    def reverse(helper, prepared):
        if prepared:
            rows = prepared.logits_indices_padded[: prepared.num_logits_indices]
            rows.copy_(rows.flip(0))

    after(FastPrefillHelper, "prepare", reverse)


def change_each_load(change):
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading import worker

    original = worker.OffloadingConnectorWorker.start_kv_transfers

    def start(connector, metadata):
        for job in metadata.load_jobs.values():
            change(job.dst_spec.block_ids)
        original(connector, metadata)

    worker.OffloadingConnectorWorker.start_kv_transfers = start


@fault("TRITON_ATTN", "reference-mismatch", engine="connector")
def connector_loads_all_blocks_into_the_first():
    change_each_load(lambda blocks: blocks.fill(blocks[0]))


@fault("TRITON_ATTN", "stray-write", engine="connector")
def connector_loads_into_the_block_before():
    change_each_load(lambda blocks: blocks.__isub__(1))


@fault("TRITON_ATTN", "output-mismatch", engine="eplb")
def graphs_keep_the_places_of_experts_from_their_capture():
    def move(runner, _):
        for state in runner.eplb_state.model_states.values():
            runner.old_map = state.logical_to_physical_map
            state.logical_to_physical_map = new = runner.old_map.clone()
            for layer, own in zip(state.model.moe_layers, new, strict=True):
                layer.router.eplb_state.logical_to_physical_map = own

    after(model_runner().GPUModelRunner, "capture_model", move)


@fault("TRITON_ATTN", "stray-write", engine="hidden-states")
def padding_rows_save_their_hidden_states_before_the_first_token():
    from vllm.model_executor.models import extract_hidden_states as module

    original = module.basic_cache
    module.basic_cache = lambda rows, cache, slots: original(
        rows, cache, slots.where(slots >= 0, slots[0] - 1)
    )


@fault("TRITON_ATTN", "output-mismatch", engine="transformers")
def transformers_graphs_make_their_own_positions():
    """As Transformers does if it is given none."""
    import torch
    from vllm.model_executor.models.transformers.base import Base

    original = Base.forward

    @functools.wraps(original)
    def forward(model, input_ids, positions, *args, **kwargs):
        own = torch.arange(len(positions), device=positions.device) if capturing() else positions
        return original(model, input_ids, own, *args, **kwargs)

    Base.forward = forward


@fault("FLASH_ATTN", "output-mismatch", engine="offload")
def offloaded_weights_are_pinned_again_after_the_capture():
    from vllm.platforms import current_platform

    def pin_again(runner, _):
        weights = runner.model.parameters()
        runner.old_weights = []
        for weight in (each for each in weights if hasattr(each, "_vllm_is_uva_offloaded")):
            old, pinned = weight.data, weight.data.cpu().pin_memory()
            weight.data = current_platform.get_accelerator_view_from_cpu_tensor(pinned)
            runner.old_weights += [old.zero_(), pinned]

    after(model_runner().GPUModelRunner, "capture_model", pin_again)


@fault("FLASH_ATTN", "output-mismatch", engine="prefetch")
def graphs_prefetch_no_weights():
    """Each layer then runs on the weights that were last copied into the shared buffer."""
    from vllm.model_executor.offloader.prefetch import _ModuleOffloader

    original = _ModuleOffloader.start_onload_to_static

    def start(offloader):
        with mock.patch.dict(offloader._param_offloaders, clear=capturing()):
            original(offloader)

    _ModuleOffloader.start_onload_to_static = start


@fault("FLASH_ATTN", "output-mismatch", engine="partition")
def inductor_s_partitions_take_in_the_attention():
    from vllm.compilation import backends

    backends.inductor_partition_rule_context = lambda _: contextlib.nullcontext()
