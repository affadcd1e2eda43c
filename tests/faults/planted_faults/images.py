"""Faults in what only multimodal models use."""

from .catalogue import fault, patch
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


@patch
def gemma_4_repaired():
    """Edits the metadata before the pieces are replayed, as its forward does eagerly."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    original = CudaGraphManager.run_pw_graph

    def run(manager, model, *args, **kwargs):
        model._clear_mm_prefix_for_full_attn_layers()
        return original(manager, model, *args, **kwargs)

    CudaGraphManager.run_pw_graph = run
