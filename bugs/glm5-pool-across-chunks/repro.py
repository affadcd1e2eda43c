"""Counts the index keys that a tiny GLM-5 Next writes for two prompts, one of them in two chunks.

Prefix caching is off. It needs only vLLM, and exits with 0 once every full pool gets its key.
"""

import json
import os
import random
import sys
import tempfile

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_DEEP_GEMM_WARMUP="skip",
    VLLM_TRITON_FORCE_FIRST_CONFIG="1",
)

from vllm import LLM, SamplingParams
from vllm.models.glm5next.nvidia.ops import kpool_compress

CONFIG = {
    "architectures": ["Glm5NextForCausalLM"],
    "model_type": "glm5_next_text",
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "dense", "dense"],
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "linear_num_heads": 4,
    "q_lora_rank": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "mhc": True,
    "mla_use_nope": True,
    "indexer_rope_interleave": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rms_norm_eps": 0.0001,
    "vocab_size": 512,
    "pad_token_id": 0,
    "max_position_embeddings": 8192,
}
ARGUMENTS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 8192,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**28,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
    "kernel_config": {
        "enable_flashinfer_autotune": False,
        "enable_cutedsl_warmup": False,
        "enable_jit_warmup": False,
        "moe_backend": "triton",
    },
}

folder = tempfile.TemporaryDirectory()
with open(f"{folder.name}/config.json", "w") as file:
    json.dump(CONFIG, file)
llm = LLM(folder.name, load_format="dummy", max_num_batched_tokens=64, **ARGUMENTS)

write, written = kpool_compress.kpool_compress_and_write_cache, []


def counted(*args, write_mask, **kwargs):
    written.append(int(write_mask.sum()))
    return write(*args, write_mask=write_mask, **kwargs)


kpool_compress.kpool_compress_and_write_cache = counted

# A pool has 16 tokens, and the first step has room for 24 tokens of the second prompt.
prompts = [{"prompt_token_ids": random.Random(seed).choices(range(512), k=40)} for seed in (0, 1)]
llm.generate(prompts, SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
print(f"The prompts have 4 full pools. Keys written in each step: {written}")
sys.exit(sum(written) != 4)
