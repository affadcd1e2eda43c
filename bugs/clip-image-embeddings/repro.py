"""A tiny CLIP embeds one image under breakable CUDA graphs, beside Transformers.

It needs only vLLM, and exits with 0 once both give the same embedding.
"""

import os
import sys
import tempfile

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_USE_BREAKABLE_CUDAGRAPH="1"
)

import torch
import transformers
from PIL import Image
from vllm import LLM

LAYERS = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "projection_dim": 128,
}
CONFIG = transformers.CLIPConfig(
    text_config=LAYERS | {"vocab_size": 512, "bos_token_id": 510, "eos_token_id": 511},
    vision_config=LAYERS | {"image_size": 32, "patch_size": 16},
    projection_dim=128,
)
ARGUMENTS = {
    "compilation_config": {"mode": 0, "cudagraph_capture_sizes": [16]},
    "attention_backend": "TRITON_ATTN",
    "dtype": "float16",
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
}
ALLOWED = 0.05

torch.manual_seed(0)
folder = tempfile.TemporaryDirectory()
model = transformers.CLIPModel(CONFIG)
model.save_pretrained(folder.name)
words = [*map(str, range(510)), "<|startoftext|>", "<|endoftext|>"]
tokenizer = transformers.CLIPTokenizer({word: number for number, word in enumerate(words)}, [])
images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
transformers.CLIPProcessor(images, tokenizer).save_pretrained(folder.name)

image = Image.new("RGB", (32, 32), "red")
prompt = {"prompt": "", "multi_modal_data": {"image": image}}
(output,) = LLM(folder.name, **ARGUMENTS).embed(prompt, use_tqdm=False)
with torch.no_grad():
    (truth,) = model.get_image_features(**images(image, return_tensors="pt")).pooler_output
error = float((torch.tensor(output.outputs.embedding) - truth / truth.norm()).norm())
print(f"The image's embedding is off by {error:.3g} from Transformers' (allowed {ALLOWED}).")
sys.exit(0 if error <= ALLOWED else 2)
