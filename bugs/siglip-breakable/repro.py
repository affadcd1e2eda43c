"""A tiny SigLIP embeds texts and an image under breakable CUDA graphs, beside Transformers.

It needs only vLLM, and exits with 0 once vLLM starts and both give the same embeddings.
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
from tokenizers import Tokenizer, models
from vllm import LLM

LAYERS = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
CONFIG = transformers.SiglipConfig(
    text_config=LAYERS | {"vocab_size": 512, "bos_token_id": 510, "eos_token_id": 511},
    vision_config=LAYERS | {"image_size": 32, "patch_size": 16},
)
ARGUMENTS = {
    "compilation_config": {"mode": 0, "cudagraph_capture_sizes": [16]},
    "attention_backend": "TRITON_ATTN",
    "dtype": "float16",
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
}
# The first text leaves its positions in the padding rows of the second.
BATCHES = [[list(range(8, 24))], [[4, 5, 6]], [[7, 8], [9], [10, 11, 12]]]
ALLOWED = 0.05

torch.manual_seed(0)
folder = tempfile.TemporaryDirectory()
model = transformers.SiglipModel(CONFIG).requires_grad_(False)
model.save_pretrained(folder.name)
words = models.WordLevel({str(number): number for number in range(512)}, "3")
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
transformers.SiglipProcessor(images, tokenizer).save_pretrained(folder.name)
llm = LLM(folder.name, **ARGUMENTS)

image = Image.new("RGB", (32, 32), "red")
outputs = llm.embed({"prompt": "", "multi_modal_data": {"image": image}}, use_tqdm=False)
truths = [model.get_image_features(**images(image, return_tensors="pt"))]
for texts in BATCHES:
    outputs += llm.embed([{"prompt_token_ids": text} for text in texts], use_tqdm=False)
    truths += [model.get_text_features(torch.tensor([text])) for text in texts]
found = torch.tensor([output.outputs.embedding for output in outputs])
wanted = torch.nn.functional.normalize(torch.cat([truth.pooler_output for truth in truths]))
error = float((found - wanted).norm(dim=1).max())
print(f"The embeddings are off by up to {error:.3g} from Transformers' (allowed {ALLOWED}).")
sys.exit(0 if error <= ALLOWED else 2)
