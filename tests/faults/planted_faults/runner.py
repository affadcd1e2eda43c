"""Faults in the runner and its dispatcher."""

from .catalogue import fault
from .tools import after, block_tables, model_runner


@fault("TRITON_ATTN", "wrong-mode")
def graphs_never_dispatched():
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    def forget(manager, _):
        manager._graphs_captured = False

    after(CudaGraphManager, "capture", forget)


@fault("TRITON_ATTN", "wrong-mode")
def prefill_taken_for_decode():
    """vllm#49918: the dispatcher looks at the shape of a batch alone."""
    module = model_runner()
    original = module.get_uniform_decode_token_count

    def by_shape(requests, tokens, longest, *args, **kwargs):
        return original(requests, tokens, longest, True)

    module.get_uniform_decode_token_count = by_shape


@fault("TRITON_ATTN", "moved-pointer")
def padded_into_fresh_tensors():
    """The runner pads the slot mapping into a new tensor, and the graph's own stays empty."""
    runner = model_runner().GPUModelRunner
    original = runner.prepare_attn

    def prepare(self, batch):
        tables, slots = original(self, batch)
        fresh = slots.clone()
        slots.fill_(-1)
        return tables, fresh

    runner.prepare_attn = prepare


@fault("TRITON_ATTN", "output-mismatch")
def stale_padding_slots():
    """vllm#21196: padding tokens keep the slots of an earlier step, and overwrite its keys."""
    original = block_tables().compute_slot_mappings

    def compute(tables, *args, **kwargs):
        before = tables.slot_mappings.clone()
        slots = original(tables, *args, **kwargs)
        return slots.copy_(slots.where(slots >= 0, before[:, : slots.shape[1]]))

    block_tables().compute_slot_mappings = compute


@fault("TRITON_ATTN", "reference-mismatch")
def dummy_run_keeps_slots():
    """vllm#49757: a dummy run writes where the last real step did."""
    block_tables().get_dummy_slot_mappings = lambda tables, n: tables.slot_mappings[:, :n]


@fault("TRITON_ATTN", "reference-mismatch")
def rejected_drafts_kept():
    """The runner moves a request on by all of its drafts."""
    runner = model_runner().GPUModelRunner
    original = runner.postprocess_sampled

    def postprocess(self, slots, tokens, sampled, rejected, *args, **kwargs):
        original(self, slots, tokens, sampled, rejected * 0, *args, **kwargs)

    runner.postprocess_sampled = postprocess


@fault("TRITON_ATTN", "reference-mismatch")
def cached_blocks_misplaced():
    """A request that finds a prefix in the cache gets its blocks in the wrong order."""
    owner = model_runner().GPUModelRunner
    original = owner.add_requests

    def add(runner, output):
        for new in output.scheduled_new_reqs:
            if new.num_computed_tokens:
                new.block_ids = tuple(blocks[::-1] for blocks in new.block_ids)
        original(runner, output)

    owner.add_requests = add
