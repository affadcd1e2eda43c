"""Faults in what a backend's forward hands to its kernels."""

from .catalogue import fault, patch
from .tools import after, capturing, change_triton_launch, model_runner, triton_attn


@fault("TRITON_ATTN", "frozen-launch")
def frozen_host_value():
    """No address moves: forward bounds the lengths by a host value, which a capture freezes."""
    change_triton_launch(lambda a: {"seqused_k": a["seqused_k"].clamp(max=a["max_seqlen_k"])})

    def as_filled(builder, built):
        built.max_seq_len = 1

    after(triton_attn().TritonAttentionMetadataBuilder, "build_for_cudagraph_capture", as_filled)


@fault("TRITON_ATTN", "reference-mismatch")
def newest_key_dropped():
    """Wrong in every mode, and by a single token: a decode does not see itself."""

    def shorten(arguments):
        lengths, decodes = arguments["seqused_k"], arguments["cu_seqlens_q"].diff() == 1
        return {"seqused_k": lengths - (decodes & (lengths > 1)).to(lengths.dtype)}

    change_triton_launch(shorten)


@fault("TRITON_ATTN", "reference-mismatch")
def scale_off_by_a_tenth():
    change_triton_launch(lambda arguments: {"softmax_scale": arguments["softmax_scale"] * 1.1})


@fault("TRITON_ATTN", "capture-failed")
def sync_in_forward():
    """vllm#40807: forward copies the query offsets to the host."""
    change_triton_launch(lambda a: {"max_seqlen_q": int(a["cu_seqlens_q"].diff().max())})


@fault("TRITON_ATTN", "output-mismatch", engine="drafts")
def graphs_take_one_token_a_request():
    """vllm#47144: the captured launch treats each row as a decode, so drafts see later drafts."""
    change_triton_launch(lambda a: {"causal": not capturing()})


@fault("TRITON_ATTN", "output-mismatch", engine="window")
def window_lost_in_capture():
    """vllm#45232: the window is worked out from capture-time lengths, which fit inside it."""
    change_triton_launch(lambda arguments: {"window_size": (-1, -1)} if capturing() else {})


@fault("TRITON_ATTN", "output-mismatch")
def plan_made_once():
    """vllm#42444: the warm-up derives the lengths, so that work is left out of the graph."""
    latest, captured = [], []

    def plan(arguments):
        if capturing():
            captured.extend(latest)
        else:
            latest[:] = [arguments["seqused_k"].clone()]
        return {"seqused_k": latest[0]}

    change_triton_launch(plan)


def scaled_outside_captures():
    """A graph keeps the scale of its warm-up, which is off by a few last bits."""
    import torch

    latest, captured, serving = [], [], []
    after(model_runner().GPUModelRunner, "capture_model", lambda *_: serving.append(True))

    def scaled(queries):
        if capturing():
            captured.extend(latest)
        else:
            nudge = max(1e-4, torch.finfo(queries.dtype).eps)
            latest[:] = [queries.new_full([1], 1 + nudge * bool(serving))]
        return queries * latest[0]

    return scaled


@fault("TRITON_ATTN", "output-mismatch")
def stale_scale_outside_the_metadata():
    """vllm#42444: the warm-up works a scale out, and the graph never does again."""
    scaled = scaled_outside_captures()
    change_triton_launch(lambda arguments: {"q": scaled(arguments["q"])})


@fault("TRITON_ATTN", "output-mismatch", engine="llama/PIECEWISE")
def stale_scale_between_the_pieces():
    """vllm#42444: the same, in the part of the layer that a piecewise graph holds."""
    from vllm.model_executor.layers.attention import Attention

    original, scaled = Attention.forward, scaled_outside_captures()
    Attention.forward = lambda layer, q, *args, **kwargs: original(
        layer, scaled(q), *args, **kwargs
    )


@fault("TRITON_MLA", "output-mismatch", engine="mla/FULL_AND_PIECEWISE")
def stale_scale_behind_other_splits():
    """The same, where the graph also splits its work otherwise than an eager forward."""
    from vllm.v1.attention.backends.mla import triton_mla

    original, scaled = triton_mla.decode_attention_fwd, scaled_outside_captures()
    triton_mla.decode_attention_fwd = lambda q, *args, **kwargs: original(
        scaled(q), *args, **kwargs
    )


def rescale_after_the_capture(impl):
    """By less than the tolerance, as a scale that is calibrated on the first requests would be."""

    def rescale(runner, _):
        for layer in runner.compilation_config.static_forward_context.values():
            if isinstance(getattr(layer, "impl", None), impl):
                layer.impl.scale *= 1.0001 if runner.device.type == "cpu" else 1.002

    after(model_runner().GPUModelRunner, "capture_model", rescale)


@fault("TRITON_ATTN", "frozen-launch")
def scale_frozen_within_the_tolerance():
    rescale_after_the_capture(triton_attn().TritonAttentionImpl)


@fault("TRITON_MLA", "frozen-launch", engine="mla/FULL_AND_PIECEWISE")
def scale_frozen_behind_other_splits():
    from vllm.v1.attention.backends.mla.triton_mla import TritonMLAImpl

    rescale_after_the_capture(TritonMLAImpl)


@fault("TRITON_ATTN", "output-mismatch", engine="fp8")
def fp8_graph_off_by_a_tenth():
    """Less than what the cache's rounding does to a row, so Transformers cannot vouch for it."""

    def scale(arguments):
        wrong = capturing() and arguments["k"].element_size() == 1
        return {"softmax_scale": arguments["softmax_scale"] * (1.1 if wrong else 1)}

    change_triton_launch(scale)


@fault("TRITON_ATTN", "output-mismatch", engine="fp8")
def kv_scale_frozen_at_capture():
    """The graph has the default scale of the keys, and not the one that was loaded."""
    change_triton_launch(lambda a: {"k_descale": a["k_descale"] ** 0} if capturing() else {})


def _second_layer_has_another_scale(when):
    impl = triton_attn().TritonAttentionImpl
    original = impl.forward

    def forward(self, layer, *args, **kwargs):
        scale = self.scale
        self.scale = scale / 2 if ".1." in f".{layer.layer_name}" and when() else scale
        try:
            return original(self, layer, *args, **kwargs)
        finally:
            self.scale = scale

    impl.forward = forward


@patch
def second_layer_has_another_scale():
    _second_layer_has_another_scale(lambda: True)


@patch
def second_layer_s_graph_has_another_scale():
    _second_layer_has_another_scale(capturing)
