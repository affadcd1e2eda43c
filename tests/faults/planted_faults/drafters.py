"""Faults that leave the target's rows right. A user would see only fewer accepted drafts."""

import dataclasses

from .catalogue import fault
from .tools import after, capturing, keep_own_lengths, model_runner


def speculators():
    from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator

    return speculator


def dflash():
    from vllm.v1.worker.gpu.spec_decode.dflash import speculator

    return speculator.DFlashSpeculator


@fault("TRITON_ATTN", "reference-mismatch", engine="eagle3/FULL_AND_PIECEWISE")
def drafter_goes_on_from_rejected_drafts():
    """In every mode."""
    module = speculators()
    original = module.prepare_prefill_inputs
    module.prepare_prefill_inputs = lambda *args: original(*args[:5], args[5] * 0, *args[6:])


@fault("TRITON_ATTN", "output-mismatch", engine="eagle3/FULL_AND_PIECEWISE")
def graph_keeps_one_inner_hidden_state():
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    def overwrite(_, output):
        output[1][1] = output[1][0]

    after(ModelCudaGraphManager, "run_fullgraph", overwrite)


@fault("TRITON_ATTN", "stray-write", engine="eagle3/FULL_AND_PIECEWISE")
def idle_drafter_keeps_its_slots():
    """Like vllm#49757, in a drafter."""
    speculator = speculators().TargetDependentARSpeculator
    original, last = speculator.propose, []

    def propose(self, *args, **kwargs):
        slots = self.block_tables.slot_mappings if hasattr(self, "block_tables") else None
        if not kwargs.get("dummy_run"):
            last[:] = [slots.clone()]
        elif last:
            slots.copy_(last[0])
        return original(self, *args, **kwargs)

    speculator.propose = propose


@fault("TRITON_ATTN", "padding-leak", engine="eagle3/FULL_AND_PIECEWISE")
def drafter_scales_over_padding_rows():
    """Too slightly for a tolerance."""
    speculator = speculators().TargetDependentARSpeculator

    def scale(_, outputs):
        outputs[0].mul_(1 + 4e-3 * outputs[0].float().sum().cos())

    after(speculator, "_run_model", scale)


@fault("TRITON_ATTN", "reference-mismatch", engine="eagle3/FULL_AND_PIECEWISE")
def skipped_drafts_skip_the_cache_too():
    speculator = speculators().TargetDependentARSpeculator
    original = speculator._prefill

    def prefill(self, count, tokens, metadata, slots, *args, **kwargs):
        if kwargs.get("skip_sample"):
            self.block_tables.slot_mappings.fill_(-1)
        return original(self, count, tokens, metadata, slots, *args, **kwargs)

    speculator._prefill = prefill


@fault("TRITON_ATTN", "wrong-mode", engine="eagle3/FULL_AND_PIECEWISE")
def placeholder_drafts_count_as_a_prompt():
    runner = model_runner().GPUModelRunner
    original = runner.gather_batch_req_state

    def gather(self, *args):
        state, uniform = original(self, *args)
        padded = state and state.has_prefill and state.num_draft_tokens_np is not None
        return state, None if padded else uniform

    runner.gather_batch_req_state = gather


@fault("TRITON_ATTN", "wrong-mode", engine="eagle/FULL_AND_PIECEWISE")
def longest_drafts_hide_the_other_graphs():
    """vllm#56136."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    def hide(manager, _):
        graphs = manager._decode_descs
        manager._decode_descs = {k: v for k, v in graphs.items() if k[0] == max(graphs)[0]}

    after(CudaGraphManager, "_init_candidates", hide)


@fault("TRITON_ATTN", "dangling-pointer", engine="dflash/FULL_AND_PIECEWISE")
def dflash_captures_with_a_copy_of_seq_lens():
    from vllm.v1.worker.gpu.spec_decode.dflash import cudagraph

    original = cudagraph._prepare_dflash_inputs_to_capture

    def prepare(*args, **kwargs):
        state = original(*args, **kwargs)
        for layer, built in state[0].items():
            state[0][layer] = dataclasses.replace(built, seq_lens=built.seq_lens.clone())
        return state

    cudagraph._prepare_dflash_inputs_to_capture = prepare


@fault("TRITON_ATTN", "stray-write", engine="dflash/FULL_AND_PIECEWISE")
def dflash_keeps_the_context_slots_of_padding():
    """Their rows are stale too, so they write what those slots hold anyway."""
    original, kept = dflash()._prepare_graph_replay, {}

    def prepare(self, batch, *args):
        original(self, batch, *args)
        if not args[-1]:
            slots, real = self._context_slot_mappings, batch.num_tokens
            stale = kept.setdefault("slots", slots.new_full(slots.shape, -1))
            stale[:, :real] = slots[:, :real]
            slots.copy_(stale)

    dflash()._prepare_graph_replay = prepare


@fault("FLASHMLA", "output-mismatch", engine="mtp/FULL_AND_PIECEWISE")
def mtp_graphs_read_a_copy_of_the_hidden_states():
    """Like vllm#52383, nothing refills the buffer that they were captured with."""
    speculator, copies = speculators().TargetDependentARSpeculator, []
    original = speculator._run_model

    def run(self, *args, **kwargs):
        live = self.hidden_states
        copies[:] = copies or [live.clone()]
        if self.method == "mtp" and capturing():
            self.hidden_states = copies[0]
        try:
            return original(self, *args, **kwargs)
        finally:
            self.hidden_states = live

    speculator._run_model = run


@fault("TRITON_ATTN", "output-mismatch", engine="eagle3/FULL_AND_PIECEWISE")
def later_drafts_keep_the_builder_s_own_lengths():
    """The builder claims to update a draft's metadata in place, and forgets its own buffer."""
    keep_own_lengths()


@fault("FLASH_ATTN_MLA_SPARSE", "output-mismatch", engine="sparse-mtp/FULL_AND_PIECEWISE")
def graph_of_all_later_drafts_keeps_the_indexer_s_lengths():
    """They stay those of the capture, so the indexer selects no key of the context."""
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder as Builder

    original = Builder.update_draft_decode_metadata
    Builder.update_draft_decode_metadata = lambda *args: None if capturing() else original(*args)


@fault("TRITON_MLA", "output-mismatch", engine="experts-mtp/FULL_AND_PIECEWISE")
def graph_of_all_later_drafts_maps_its_slots_once():
    """The last draft's keys land on those of the draft before it."""
    from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

    original = AutoRegressiveSpeculator._fused_multi_step_decode

    def decode(self, *args, **kwargs):
        tables = self.block_tables
        maps = iter([tables.compute_slot_mappings])
        if capturing():
            tables.compute_slot_mappings = lambda *given: next(maps, lambda *_: None)(*given)
        try:
            return original(self, *args, **kwargs)
        finally:
            vars(tables).pop("compute_slot_mappings", None)

    AutoRegressiveSpeculator._fused_multi_step_decode = decode


@fault("TRITON_MLA", "output-mismatch", engine="experts-mtp/FULL_AND_PIECEWISE")
def drafter_s_graphs_route_by_frozen_scores():
    """Only the drafter's experts: its router's scores go through a buffer that is filled once."""
    import torch
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    def freeze(runner, _):
        for experts in runner.speculator.model.modules():
            if isinstance(experts, MoERunner):
                select = experts.router.select_experts

                def frozen(*args, select=select, router_logits, **kwargs):
                    scores = torch.zeros_like(router_logits) if capturing() else router_logits
                    return select(*args, router_logits=scores, **kwargs)

                experts.router.select_experts = frozen

    after(model_runner().GPUModelRunner, "load_model", freeze)


@fault("TRITON_ATTN", "output-mismatch", engine="eagle3-sleep/FULL_AND_PIECEWISE")
def draft_graphs_sample_with_the_seeds_of_their_capture():
    kept = []

    def renew(speculator, *_):
        kept.append(speculator.seeds)
        speculator.seeds = speculator.seeds.clone()

    after(model_runner().GPUModelRunner, "capture_model", lambda r, _: renew(r.speculator))


@fault("TRITON_ATTN", "stray-write", engine="eagle3-sleep/FULL_AND_PIECEWISE")
def padding_rows_cache_draft_logits():
    """In request slot 0, whose request may only be sitting out a step."""
    from vllm.v1.worker.gpu.spec_decode import speculator

    original = speculator.gumbel_sample

    def sample(logits, slots, temperatures, *args, **kwargs):
        slots = slots.where(slots >= 0, 0)
        return original(logits, slots, temperatures, *args, **kwargs)

    speculator.gumbel_sample = sample


def multi_module_mtp():
    from vllm.v1.worker.gpu.spec_decode.multi_module_mtp import speculator

    return speculator


@fault("TRITON_ATTN", "output-mismatch", engine="multi-mtp/FULL_AND_PIECEWISE")
def piecewise_graphs_run_only_the_first_mtp_module():
    manager = multi_module_mtp().SpeculatorCudaGraphManager
    original = manager.init_breakable_cg_runner
    manager.init_breakable_cg_runner = lambda self, model, **_: original(self, model)


@fault("TRITON_ATTN", "output-mismatch", engine="multi-mtp/FULL_AND_PIECEWISE")
def mtp_graphs_save_their_last_inputs_in_an_old_buffer():
    def move(speculator, _):
        speculator.old_buffers = [speculator.cached_target_hidden_states]
        speculator.cached_target_hidden_states = speculator.old_buffers[0].clone()

    after(multi_module_mtp().MultiModuleMTPSpeculator, "capture", move)


@fault("TRITON_ATTN", "moved-pointer", engine="dspark")
def dspark_s_graphs_put_their_drafts_into_an_old_buffer():
    """No hidden state shows it."""
    from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

    def move(speculator, _):
        speculator.draft_tokens = speculator.draft_tokens.clone()

    after(DSparkSpeculator, "capture", move)


@fault("TRITON_ATTN", "moved-pointer", engine="lilicorr")
def lilicorr_s_graphs_score_their_candidates_by_old_anchors():
    from vllm.v1.worker.gpu.spec_decode.lilicorr.speculator import LiLiCorrSpeculator

    def move(speculator, _):
        speculator.old_buffers = [speculator.anchor_hidden]
        speculator.anchor_hidden = speculator.anchor_hidden.clone()

    after(LiLiCorrSpeculator, "capture", move)


@fault("TRITON_ATTN", "reference-mismatch", engine="assistant")
def assistant_attends_to_the_keys_of_rejected_drafts():
    drafter_goes_on_from_rejected_drafts()
