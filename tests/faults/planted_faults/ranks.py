"""Faults that need several ranks."""

import os
import signal
import time
from dataclasses import replace

from .catalogue import fault, patch
from .one_batch import on_unlucky_decode
from .tools import after, after_triton_build, block_tables, change_triton_launch, model_runner


def on_rank(number):
    """A server's workers have no RANK."""
    from torch import distributed

    own = os.environ.get("RANK") or (distributed.is_initialized() and str(distributed.get_rank()))
    return own == str(number)


@fault("FLASH_ATTN_MLA", "moved-pointer", engine="mla-dcp2/FULL_AND_PIECEWISE", ranks=(0, 1))
def local_lengths_padded_into_a_fresh_tensor():
    """Like vllm#34903."""
    module = model_runner()
    original = module.prepare_dcp_local_seq_lens

    def prepare(buffer, *args, **kwargs):
        return original(buffer.clone(), *args, **kwargs)

    module.prepare_dcp_local_seq_lens = prepare


@fault("FLASHMLA", "padding-leak", engine="mla-dcp2/FULL_AND_PIECEWISE", ranks=(0, 1))
def local_lengths_keep_their_padding_rows():
    module = model_runner()
    original = module.prepare_dcp_local_seq_lens

    def prepare(buffer, lengths, requests, *args, num_reqs_padded):
        original(buffer[:requests], lengths, requests, *args)
        return buffer[:num_reqs_padded]

    module.prepare_dcp_local_seq_lens = prepare


@fault("FLASH_ATTN", "stray-write", engine="dcp2/FULL_AND_PIECEWISE", ranks=(1,))
def every_rank_caches_the_first_one_s_tokens():
    after(block_tables(), "__init__", lambda tables, _: setattr(tables, "cp_rank", 0))


@fault("TRITON_ATTN", "moved-pointer", engine="tp2/FULL_AND_PIECEWISE", ranks=(1,))
def second_rank_clones_seq_lens():
    def clone(built):
        if on_rank(1):
            built.seq_lens = built.seq_lens.clone()

    after_triton_build(clone)


@fault("TRITON_ATTN", "output-mismatch", engine="tp2/FULL_AND_PIECEWISE", ranks=(1,))
def second_rank_s_graph_reads_an_old_scale():
    """It lies outside the metadata, and the sum over the ranks makes the rows of both wrong."""
    scales = []

    def renew(built):
        if on_rank(1):
            scales.append(built.seq_lens.new_ones(1).float())
            for old in scales[-2:-1]:
                old.fill_(0.5)

    def scale(arguments):
        return {"q": arguments["q"] * scales[-1].to(arguments["q"])} if scales else {}

    after_triton_build(renew)
    change_triton_launch(scale)


@fault("TRITON_ATTN", "padding-leak", engine="tp2/FULL_AND_PIECEWISE", ranks=(1,))
def second_rank_reads_one_key_too_many():
    change_triton_launch(lambda arguments: {"seqused_k": arguments["seqused_k"] + on_rank(1)})


@fault("TRITON_ATTN", "stray-write", engine="dp2/FULL_AND_PIECEWISE", ranks=(1,))
def idle_rank_writes_the_cache():
    """Like vllm#49757, and only beside a rank that is busy."""
    module, tables, busy = model_runner(), block_tables(), []
    dispatch, original = module.dispatch_cg_and_sync_dp, tables.get_dummy_slot_mappings

    def dispatched(*args, **kwargs):
        descriptor, agreed = dispatch(*args, **kwargs)
        busy[:] = [on_rank(1) and agreed and agreed.num_reqs > 1]
        return descriptor, agreed

    def slots(self, tokens):
        return self.slot_mappings[:, :tokens] if any(busy) else original(self, tokens)

    module.dispatch_cg_and_sync_dp, tables.get_dummy_slot_mappings = dispatched, slots


@fault("TRITON_ATTN", "wrong-mode", engine="dp2/FULL_AND_PIECEWISE")
def ranks_disagree_on_the_mode():
    """The second runs eagerly and unpadded, so its collectives do not fit those of the first."""
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu import dp_utils

    original = dp_utils.sync_cudagraph_and_dp_padding

    def synced(manager, desired, tokens, requests, *args, **kwargs):
        descriptor, agreed = original(manager, desired, tokens, requests, *args, **kwargs)
        if not on_rank(1) or descriptor.cg_mode == CUDAGraphMode.NONE:
            return descriptor, agreed
        agreed.num_tokens_across_dp[1] = tokens
        return type(descriptor)(CUDAGraphMode.NONE, tokens, requests), replace(agreed, eager=True)

    dp_utils.sync_cudagraph_and_dp_padding = synced


@patch
def second_rank_dies_on_one_batch():
    on_unlucky_decode(lambda: on_rank(1) and os.kill(os.getpid(), signal.SIGSEGV))


@patch
def second_rank_hangs_on_one_batch():
    on_unlucky_decode(lambda: on_rank(1) and time.sleep(3600))


@patch
def idle_rank_s_drafter_asserts():
    """As in vLLM 0.35.0, where a padded dummy batch was not the one that the ranks agreed on."""
    from vllm.v1.worker.gpu_worker import Worker

    def check(worker, _):
        assert not hasattr(worker.model_runner.speculator, "model"), "reusing a DP sync"

    after(Worker, "execute_dummy_batch", check)
