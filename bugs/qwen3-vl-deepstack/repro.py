"""A tiny Qwen3-VL gets one text prompt twice: before and after a request with an image.

It needs only vLLM, and exits with 0 once both give the same logits under breakable graphs.
"""

import os
import sys
import tempfile

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_USE_BREAKABLE_CUDAGRAPH="1",
)

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models
from vllm import LLM, SamplingParams

SPECIAL = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
CONFIG = transformers.Qwen3VLConfig(
    text_config={
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "rope_parameters": {"rope_type": "default", "mrope_section": [12, 10, 10]},
    },
    vision_config={
        "depth": 1,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": 128,
        "deepstack_visual_indexes": [0],
    },
    vision_start_token_id=0,
    image_token_id=1,
    vision_end_token_id=2,
    video_token_id=3,
)
ARGUMENTS = {
    "compilation_config": {"mode": 0, "cudagraph_capture_sizes": [16]},
    "attention_backend": "TRITON_ATTN",
    "dtype": "float16",
    "limit_mm_per_prompt": {"image": 1, "video": 0},
    "max_logprobs": -1,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
}
ALLOWED = 0.05

torch.manual_seed(0)
folder = tempfile.TemporaryDirectory()
transformers.Qwen3VLForConditionalGeneration(CONFIG).save_pretrained(folder.name)
words = {word: number for number, word in enumerate([*SPECIAL, *map(str, range(4, 512))])}
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel(words, "4")), extra_special_tokens=SPECIAL
)
pixels = {"shortest_edge": 64 * 64, "longest_edge": 64 * 64}
images = transformers.Qwen2VLImageProcessor(patch_size=16, size=pixels)
videos = transformers.Qwen3VLVideoProcessor()
transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder.name)
llm = LLM(folder.name, **ARGUMENTS)


def logits(tokens, **more):
    wanted = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": tokens, **more}, wanted, use_tqdm=False)
    (found,) = output.outputs[0].logprobs
    values = torch.tensor([found[token].logprob for token in words.values()])
    return values - values.mean()


before = logits([10, 11, 12])
logits([0, 1, 2], multi_modal_data={"image": Image.new("RGB", (64, 64), "red")})
error = float((logits([10, 11, 12]) - before).norm() / before.norm())
print(f"After the image, the logits of the text are off by {error:.3g} (allowed {ALLOWED}).")
sys.exit(0 if error <= ALLOWED else 2)
