"""A tiny Granite 4 Vision gets one text prompt twice: before and after a request with an image.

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

LAYERS = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
CONFIG = transformers.Granite4VisionConfig(
    text_config=LAYERS | {"num_hidden_layers": 5, "vocab_size": 512},
    vision_config=LAYERS
    | {"model_type": "siglip_vision_model", "num_hidden_layers": 1, "image_size": 32},
    architectures=["Granite4VisionForConditionalGeneration"],
    image_token_index=0,
    image_grid_pinpoints=[[32, 32]],
    vision_feature_select_strategy="full",
    downsample_rate="1/2",
    deepstack_layer_map=[[-1, 0]],
    spatial_target_layers=[1, 2, 3, 4],
)
ARGUMENTS = {
    "load_format": "dummy",
    "compilation_config": {"mode": 0, "cudagraph_capture_sizes": [16]},
    "attention_backend": "TRITON_ATTN",
    "dtype": "float16",
    "limit_mm_per_prompt": {"image": 1},
    "max_logprobs": -1,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
}
ALLOWED = 0.05

folder = tempfile.TemporaryDirectory()
CONFIG.save_pretrained(folder.name)
words = {word: number for number, word in enumerate(["<image>", *map(str, range(1, 512))])}
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel(words, "1")), extra_special_tokens=["<image>"]
)
images = transformers.LlavaNextImageProcessor(
    size={"shortest_edge": 32}, crop_size=32, image_grid_pinpoints=[[32, 32]]
)
transformers.Granite4VisionProcessor(
    images, tokenizer, patch_size=16, vision_feature_select_strategy="full", downsample_rate="1/2"
).save_pretrained(folder.name)
llm = LLM(folder.name, **ARGUMENTS)


def draw_weights(model):
    """vLLM's dummy weights are so small that the image would not matter."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.data.fill_(name.endswith("weight"))


def logits(tokens, **more):
    wanted = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": tokens, **more}, wanted, use_tqdm=False)
    (found,) = output.outputs[0].logprobs
    values = torch.tensor([found[token].logprob for token in words.values()])
    return values - values.mean()


llm.apply_model(draw_weights)
before = logits([10, 11, 12])
logits([0, 10], multi_modal_data={"image": Image.new("RGB", (32, 32), "red")})
error = float((logits([10, 11, 12]) - before).norm() / before.norm())
print(f"After the image, the logits of the text are off by {error:.3g} (allowed {ALLOWED}).")
sys.exit(0 if error <= ALLOWED else 2)
