"""Patches that serve one test each: hazards, and a vLLM that is built otherwise."""

import functools
import itertools

from .catalogue import patch
from .tools import (
    after,
    after_triton_launch,
    capturing,
    change_triton_launch,
    choose_backend,
    model_runner,
    triton_attn,
)


@patch
def compilation_in_a_capture():
    import torch
    from torch.utils._python_dispatch import _disable_current_modes

    double = torch.compile(lambda x, _: x * 2, backend="eager")

    def compile_once_captured(_):
        if capturing():
            with _disable_current_modes():  # Dynamo does not start under the emulated graph.
                double(torch.ones(1), None)

    after_triton_launch(compile_once_captured)


@patch
def two_compilations_at_most():
    """Each size of batch takes one, as each kind of shape does in FlexAttention."""
    import torch

    torch._dynamo.config.recompile_limit = 2
    double = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True, dynamic=False)
    after_triton_launch(lambda given: capturing() or double(torch.ones(len(given["q"]))))


@patch
def repeats_compile_another_function():
    """Each time anew, and only when a started engine is told to run without graphs."""
    import torch

    module, sizes, started = model_runner(), itertools.count(2), []
    original = module.dispatch_cg_and_sync_dp
    triple = torch.compile(lambda x: x * 3, backend="eager", fullgraph=True, dynamic=False)

    @functools.wraps(original)
    def dispatch(*args, **kwargs):
        if kwargs.get("need_eager") and started:
            triple(torch.ones(next(sizes)))
        return original(*args, **kwargs)

    module.dispatch_cg_and_sync_dp = dispatch
    after(module.GPUModelRunner, "capture_model", lambda *_: started.append(True))


@patch
def nan_in_padding_rows():
    """vllm#57094: a row of length zero is divided by zero. No real row changes."""

    def spoil(arguments):
        out = arguments["out"]
        rows = out.new_ones(len(out)).cumsum(0)
        out.div_((rows <= arguments["cu_seqlens_q"][-1])[:, None, None])

    after_triton_launch(spoil)


@patch
def nan_in_the_null_block():

    def spoil(arguments):
        arguments["k"][0, -1].fill_(float("nan"))

    after_triton_launch(spoil)


@patch
def graph_stores_other_values():
    """The step's own rows are right, because the cache is spoilt after attention has read it."""

    def spoil(arguments):
        if capturing():
            values, last = arguments["v"], arguments["seqused_k"][:1].long() - 1
            size = values.shape[1]
            block = arguments["block_table"][0].index_select(0, last // size).long()
            values[block, last % size] *= 2

    after_triton_launch(spoil)


@patch
def write_after_the_forward():
    """The runner's work after sampling writes to the last block of the cache."""

    def spoil(runner, _):
        runner.kv_caches[0][-1].data.add_(1)

    after(model_runner().GPUModelRunner, "sample_tokens", spoil)


@patch
def slot_mappings_made_elsewhere():
    """As a later vLLM might: the function is still there, and the runner goes round it."""
    module = model_runner()
    original = module.build_slot_mappings_by_layer

    def go_round(*_):
        module.build_slot_mappings_by_layer = original

    after(module.GPUModelRunner, "load_model", go_round)


@patch
def batch_loses_a_field():
    def forget(runner, _):
        if runner.execute_model_state and runner.req_states.req_id_to_index:
            del runner.execute_model_state.input_batch.req_ids

    after(model_runner().GPUModelRunner, "execute_model", forget)


@patch
def later_captures_fail():
    """The graphs round differently from an eager forward, and cannot be made again."""
    serving = []
    after(model_runner().GPUModelRunner, "capture_model", lambda *_: serving.append(True))

    def launch(arguments):
        if capturing() and serving:
            raise RuntimeError("no room for another graph")
        return {"softmax_scale": arguments["softmax_scale"] * (1.00001 if capturing() else 1)}

    change_triton_launch(launch)


@patch
def forward_refuses_padded_metadata():
    """As FlashInfer's sparse MLA does, whose plan is for the real rows only."""

    def check(arguments):
        if not capturing() and arguments["cu_seqlens_q"][-1] != len(arguments["q"]):
            raise ValueError("rows must match the planned query shape")
        return {}

    change_triton_launch(check)


@patch
def backend_wrapped_in_a_subclass():
    """As vLLM does for chunked attention."""
    module = triton_attn()
    module.Wrapped = type("Wrapped", (module.TritonAttentionBackend,), {})
    choose_backend(f"{module.__name__}.Wrapped")


@patch
def one_layer_has_another_implementation():
    def swap(runner, _):
        layer = runner.model.model.layers[1].self_attn.attn
        own = type(layer.impl)
        members = {name: value for name, value in vars(own).items() if name != "_abc_impl"}
        layer.impl.__class__ = type(own)("Other", own.__bases__, members)

    after(model_runner().GPUModelRunner, "load_model", swap)


@patch
def forward_replays_its_own_graph():
    """A layer keeps a graph of its own, and replays it in any mode."""
    import torch

    graphs = []

    def capture(runner, _):
        graphs.extend([torch.cuda.CUDAGraph(), torch.zeros(1, device=runner.device)])
        with torch.cuda.graph(graphs[0]):
            graphs[1].add_(1)

    after(model_runner().GPUModelRunner, "capture_model", capture)
    after_triton_launch(lambda _: graphs and not capturing() and graphs[0].replay())


@patch
def noisy_transformers():
    import torch
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    def disturb(norm, rows):
        return rows + torch.randn_like(rows) if norm.weight.dtype == torch.float16 else rows

    original = LlamaRMSNorm.forward
    LlamaRMSNorm.forward = lambda norm, rows: disturb(norm, original(norm, rows))


@patch
def decodes_scale_off_by_a_tenth():
    """In every mode, so an eager repeat has it too."""
    change_triton_launch(
        lambda a: {"softmax_scale": a["softmax_scale"] * (1.1 if a["max_seqlen_q"] == 1 else 1)}
    )


@patch
def batch_lacks_a_field_that_is_only_read():
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    original = DefaultModelState.prepare_attn

    def prepare(state, batch, *args, **kwargs):
        built = original(state, batch, *args, **kwargs)
        del batch.seq_lens
        return built

    DefaultModelState.prepare_attn = prepare


@patch
def backend_is_not_implemented():
    def __init__(self, *args, **kwargs):
        raise NotImplementedError("this kernel comes later")

    triton_attn().TritonAttentionImpl.__init__ = __init__


@patch
def model_raises_as_dots3_does():
    """In its first forward, before any backend starts."""
    from vllm.model_executor.layers.attention import Attention

    Attention.forward = lambda layer, *args, **kwargs: layer.use_residual_sequence_parallel
