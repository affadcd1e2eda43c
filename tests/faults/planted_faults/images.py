"""Faults in what only multimodal models use."""

from .catalogue import fault
from .tools import after


@fault("TRITON_ATTN", "reference-mismatch", engine="mrope")
def decodes_forget_their_images():
    """An image takes fewer positions than tokens, and later tokens must be shifted by as many."""
    from vllm.v1.worker.gpu.mm.rope import RopeState

    after(RopeState, "init_prefill_positions", lambda state, _: state.prefill_delta.np.fill(0))


@fault("TRITON_ATTN", "output-mismatch", engine="mm-prefix/FULL_AND_PIECEWISE")
def embeddings_in_a_new_buffer():
    from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

    def replace(runner, _):
        runner.inputs_embeds = runner.inputs_embeds.clone()

    after(EncoderRunner, "gather_mm_embeddings", replace)
