"""A tiny Gemma 4 with fast prefill gets one prompt twice: in a breakable graph, and without one.

It needs only vLLM, and exits with 0 once both give the same first token's logits.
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
from transformers import Gemma4ForCausalLM, Gemma4TextConfig
from vllm import LLM, SamplingParams

CONFIG = Gemma4TextConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=4,
    num_kv_shared_layers=2,
    layer_types=["sliding_attention", "full_attention"] * 2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=64,
    global_head_dim=128,
    vocab_size_per_layer_input=512,
    hidden_size_per_layer_input=16,
    initializer_range=0.1,
)
ARGUMENTS = {
    "kv_sharing_fast_prefill": True,
    "compilation_config": {"mode": 0, "cudagraph_capture_sizes": [16]},
    "attention_backend": "TRITON_ATTN",
    "dtype": "float32",
    "skip_tokenizer_init": True,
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
Gemma4ForCausalLM(CONFIG).save_pretrained(folder.name)
llm = LLM(folder.name, **ARGUMENTS)


def logits(*lengths):
    """Of the first prompt."""
    prompts = [{"prompt_token_ids": list(range(10, 10 + length))} for length in lengths]
    wanted = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    (found,) = llm.generate(prompts, wanted, use_tqdm=False)[0].outputs[0].logprobs
    values = torch.tensor([found[token].logprob for token in range(CONFIG.vocab_size)])
    return values - values.mean()


graph, eager = logits(10), logits(10, 20)  # The second batch is too large for the graph.
error = float((graph - eager).norm() / eager.norm())
print(f"Under the graph, the logits are off by {error:.3g} (allowed {ALLOWED}).")
sys.exit(0 if error <= ALLOWED else 2)
