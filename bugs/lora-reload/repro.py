"""Reloads the weights of a tiny Granite hybrid that is served with LoRA.

It needs only vLLM, and exits with 0 once that works.
"""

import os
import tempfile

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
)

from transformers import GraniteMoeHybridConfig, GraniteMoeHybridForCausalLM
from vllm import LLM

CONFIG = GraniteMoeHybridConfig(
    vocab_size=512,
    hidden_size=128,
    num_hidden_layers=2,
    layer_types=["mamba", "attention"],
    num_attention_heads=2,
    num_local_experts=0,
    shared_intermediate_size=128,
    mamba_n_heads=4,
    mamba_d_state=16,
)
ARGUMENTS = {
    "enable_lora": True,
    "enforce_eager": True,
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
}

folder = tempfile.TemporaryDirectory()
GraniteMoeHybridForCausalLM(CONFIG).save_pretrained(folder.name)
LLM(folder.name, **ARGUMENTS).collective_rpc("reload_weights")
print("The weights are reloaded.")
