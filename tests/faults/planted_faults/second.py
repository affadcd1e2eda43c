"""Second faults, in the cases that a known bug of the gate spoils.

Most give the kind of finding that the bug gives. Beside a bug with a patch they are even in the
same steps and requests, so that only the proof can tell them from it.
"""

from .catalogue import second_fault
from .tools import after, model_runner

GRAPHS = "FULL_AND_PIECEWISE"
WRONG = "reference-mismatch"


def swap_a_token(where):
    """`where(context, tokens, batch)` picks the requests whose first new token becomes another."""

    def swap(runner, batch):
        spans = list(zip(batch.num_computed_tokens_np, batch.num_scheduled_tokens, strict=False))
        for start, span in zip(batch.query_start_loc_np, spans, strict=False):
            if where(*span, spans):
                batch.input_ids[start] = (batch.input_ids[start] + 1) % 16

    after(model_runner().GPUModelRunner, "prepare_inputs", swap)


@second_fault(
    "flash-attn-window", "FLASH_ATTN", WRONG, f"window/{GRAPHS}", "decode 3", "across a block of 16"
)
def wrong_prompt_before_a_window_s_decodes():
    swap_a_token(lambda context, tokens, _: not context and tokens > 1)


@second_fault(
    "flashmla-fp8-chunks", "FLASHMLA", WRONG, f"mla-fp8/{GRAPHS}", "short chunks over three blocks"
)
def wrong_prompt_before_a_short_chunk():
    swap_a_token(lambda context, tokens, _: not context and tokens > 1)


@second_fault(
    "flash-attn-dcp-padding",
    "FLASH_ATTN",
    WRONG,
    f"dcp2/{GRAPHS}",
    "decode 3",
    "across blocks of 64 and 128",
)
def wrong_decode_beside_dcp_s_padding():
    swap_a_token(lambda context, tokens, _: context and tokens == 1)


@second_fault(
    "flash-attn-dcp-schedule",
    "FLASH_ATTN",
    "moved-pointer",
    f"dcp2/{GRAPHS}",
    "idle between decodes",
)
def moved_table_beside_dcp_s_schedule():
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    def move(builder, built):
        built.block_table = built.block_table.clone()

    after(FlashAttentionMetadataBuilder, "build", move)


@second_fault(
    "linear-one-token-prompt",
    "LINEAR",
    WRONG,
    f"linear/{GRAPHS}",
    "decode 3",
    "mixed 4 of one token each",
)
def wrong_decode_beside_a_one_token_prompt():
    swap_a_token(lambda context, tokens, _: context > 4 and tokens == 1)


@second_fault(
    "recurrent-placeholder-drafts",
    "SHORT_CONV",
    WRONG,
    f"lfm-drafts/{GRAPHS}",
    "placeholder drafts on a new prompt",
)
def wrong_decode_beside_placeholders():
    swap_a_token(lambda context, _, batch: context and any(not other for other, _ in batch))


@second_fault(
    "recurrent-drafts-beside-a-prompt",
    "SHORT_CONV",
    WRONG,
    f"lfm-drafts/{GRAPHS}",
    "drafts end beside a short prompt",
)
def wrong_decode_beside_a_short_prompt():
    swap_a_token(lambda context, tokens, batch: context and tokens == 1 and (0, 4) in batch)


@second_fault(
    "turboquant-chunk", "TURBOQUANT", WRONG, f"turboquant/{GRAPHS}", "chunks on long contexts"
)
def wrong_chunk_beside_a_new_prompt():
    def where(context, tokens, batch):
        longest = max((length for before, length in batch if not before), default=0)
        return context and tokens > 1 and context + tokens <= longest

    swap_a_token(where)
