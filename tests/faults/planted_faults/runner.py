"""Faults in the runner and its dispatcher."""

from .catalogue import fault
from .tools import after, block_tables, choose_backend, model_runner


@fault("TRITON_ATTN", "wrong-mode")
def graphs_never_dispatched():
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    def forget(manager, _):
        manager._graphs_captured = False

    after(CudaGraphManager, "capture", forget)


@fault("TRITON_ATTN", "wrong-mode", engine="llama/FULL_AND_PIECEWISE")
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


@fault("TRITON_ATTN", "stray-write")
def stale_padding_slots():
    """vllm#21196: padding tokens keep the slots of an earlier step, and overwrite its keys."""
    original = block_tables().compute_slot_mappings

    def compute(tables, *args, **kwargs):
        before = tables.slot_mappings.clone()
        slots = original(tables, *args, **kwargs)
        return slots.copy_(slots.where(slots >= 0, before[:, : slots.shape[1]]))

    block_tables().compute_slot_mappings = compute


@fault("TRITON_ATTN", "stray-write")
def dummy_run_keeps_slots():
    """vllm#49757: a dummy run writes where the last real step did."""
    block_tables().get_dummy_slot_mappings = lambda tables, n: tables.slot_mappings[:, :n]


@fault("TRITON_ATTN", "reference-mismatch", engine="drafts")
def rejected_drafts_kept():
    """The runner moves a request on by all of its drafts."""
    runner = model_runner().GPUModelRunner
    original = runner.postprocess_sampled

    def postprocess(self, slots, tokens, sampled, rejected, *args, **kwargs):
        original(self, slots, tokens, sampled, rejected * 0, *args, **kwargs)

    runner.postprocess_sampled = postprocess


@fault("TRITON_ATTN", "reference-mismatch", engine="drafts")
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


@fault("FLASH_ATTN", "output-mismatch")
def padded_after_metadata():
    """vllm#23789: the metadata of a FULL step is built for the real requests and tokens."""
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    original = DefaultModelState.prepare_attn

    def prepare(state, batch, mode, *args, **kwargs):
        return original(state, batch, CUDAGraphMode.NONE, *args, **kwargs)

    DefaultModelState.prepare_attn = prepare


@fault("TRITON_ATTN", "output-mismatch")
def query_offsets_padded_with_zeros():
    """vllm#19321: the tail of query_start_loc decreases, and kernels search it by bisection."""

    def pad(_, batch):
        batch.query_start_loc[batch.num_reqs + 1 :] = 0

    after(model_runner().GPUModelRunner, "prepare_inputs", pad)


@fault("TRITON_ATTN", "capture-failed")
def capture_batch_has_no_blocks():
    """vllm#53658: the dummy requests of a capture point far outside the cache."""

    def spoil(_, tables):
        for table in tables:
            table.fill_(1 << 30)

    original = model_runner().GPUModelRunner.capture_model

    def capture(runner, *args, **kwargs):
        after(block_tables(), "get_dummy_block_tables", spoil)
        return original(runner, *args, **kwargs)

    model_runner().GPUModelRunner.capture_model = capture


@fault("TRITON_ATTN", "wrong-mode")
def eager_repeat_replays_a_graph():
    """The dispatcher pays no heed to a demand for an eager step."""
    module = model_runner()
    original = module.dispatch_cg_and_sync_dp

    def dispatch(manager, *args, need_eager=False, **kwargs):
        captured = manager is not None and manager._graphs_captured
        return original(manager, *args, need_eager=need_eager and not captured, **kwargs)

    module.dispatch_cg_and_sync_dp = dispatch


@fault("FLEX_ATTENTION", "wrong-backend")
def backend_silently_swapped():
    """The platform falls back on another backend, whose rows are as right."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    choose_backend(AttentionBackendEnum.TRITON_ATTN.get_path())


@fault("TRITON_ATTN", "padding-leak")
def padding_requests_keep_their_lengths():
    module = model_runner()
    original = module.GPUModelRunner.prepare_inputs

    def prepare(runner, *args):
        before = runner.input_buffers.seq_lens.clone()
        batch = original(runner, *args)
        runner.input_buffers.seq_lens[batch.num_reqs :] = before[batch.num_reqs :]
        return batch

    module.GPUModelRunner.prepare_inputs = prepare
