"""Faults that need a rare sequence of steps, or unusual limits. They measure `cgcheck explore`."""

import ctypes

from .catalogue import rare
from .tools import after, block_tables, model_runner, triton_attn


@rare("reference-mismatch")
def offsets_kept_for_equal_totals():
    """The graphs' query offsets are refilled only if the number of requests or tokens changes."""
    Builder = triton_attn().TritonAttentionMetadataBuilder
    original = Builder.build

    def build(builder, common_prefix_len, common_attn_metadata, *args, **kwargs):
        built = original(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)
        offsets, on_host = built.query_start_loc, common_attn_metadata.query_start_loc_cpu
        config = builder.vllm_config
        # With a draft model, its passes would set this off in nearly every step.
        if config.speculative_config or (
            on_host[-1] > config.compilation_config.max_cudagraph_capture_size
        ):
            return built
        buffer = vars(builder).setdefault("own_offsets", offsets.new_zeros(4097))
        totals = len(offsets), int(on_host.diff().count_nonzero()), int(on_host[-1])
        if totals != vars(builder).get("totals"):
            buffer[: len(offsets)] = offsets
        builder.totals, built.query_start_loc = totals, buffer[: len(offsets)]
        return built

    Builder.build = build


@rare("reference-mismatch")
def steady_decode_judged_by_lengths():
    """The block tables are not gathered again if every length has grown by one within its block."""
    Runner, tables = model_runner().GPUModelRunner, block_tables()
    original, gather = Runner.prepare_attn, tables.gather_block_tables
    state = {"lengths": None, "steady": False}

    def prepare(runner, batch):
        starts = runner.req_states.num_computed_tokens_np[batch.idx_mapping_np].tolist()
        decodes = batch.num_tokens == len(starts)
        within = all(start % runner.cache_config.block_size for start in starts)
        state["steady"] = decodes and within and starts == state["lengths"]
        state["lengths"] = [start + 1 for start in starts] if decodes else None
        return original(runner, batch)

    def gather_unless_steady(self, mapping, num_reqs_padded, **kwargs):
        if state["steady"]:
            return tuple(table[:num_reqs_padded] for table in self.input_block_tables)
        return gather(self, mapping, num_reqs_padded, **kwargs)

    Runner.prepare_attn, tables.gather_block_tables = prepare, gather_unless_steady
    after(tables, "get_dummy_block_tables", lambda *_: state.update(lengths=None))


@rare("stray-write")
def slots_kept_after_a_preemption():
    """Like vllm#37728, but only a step that preempts leaves its slots to the next dummy run."""
    Runner, tables = model_runner().GPUModelRunner, block_tables()
    original, dummy = Runner.finish_requests, tables.get_dummy_slot_mappings
    state = {"preempted": False}

    def finish(runner, output):
        if output.total_num_scheduled_tokens:
            state["preempted"] = bool(output.preempted_req_ids)
        original(runner, output)

    def slots(self, tokens):
        return self.slot_mappings[:, :tokens] if state["preempted"] else dummy(self, tokens)

    Runner.finish_requests, tables.get_dummy_slot_mappings = finish, slots


@rare("crash")
def freed_twice_by_a_second_preemption():
    """What a preemption frees is not made anew when the request resumes."""
    Runner = model_runner().GPUModelRunner
    original = Runner.finish_requests
    freed = set()

    def finish(runner, output):
        if freed & set(output.preempted_req_ids or ()):
            ctypes.string_at(0)
        freed.update(output.preempted_req_ids or ())
        freed.difference_update(output.finished_req_ids)
        original(runner, output)

    Runner.finish_requests = finish


@rare("reference-mismatch")
def last_partial_block_has_no_column():
    """Like vllm#39809: a fixed block table's width is the model's length, rounded down."""

    def refill(builder, built):
        table = built.block_table
        width = max(1, builder.vllm_config.model_config.max_model_len // builder.block_size)
        buffer = vars(builder).setdefault("own_table", table.new_zeros(513, width))
        built.block_table = buffer[: len(table)].copy_(table[:, :width])

    after(triton_attn().TritonAttentionMetadataBuilder, "build", refill)
