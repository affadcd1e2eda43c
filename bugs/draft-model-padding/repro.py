"""Serves eight requests that end at once, and then seven, with a draft model under FULL graphs.

It needs only vLLM, and exits with 0 once the engine survives that.
"""

import os
import tempfile

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_USE_BREAKABLE_CUDAGRAPH="1",
)

from transformers import LlamaConfig, LlamaForCausalLM
from vllm import LLM, SamplingParams

CONFIG = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=2,
)
ARGUMENTS = {
    "compilation_config": {"mode": 0, "cudagraph_capture_sizes": [8, 32]},
    "attention_backend": "TRITON_ATTN",
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
}

folder = tempfile.TemporaryDirectory()
LlamaForCausalLM(CONFIG).save_pretrained(folder.name)
drafter = {"method": "draft_model", "model": folder.name, "num_speculative_tokens": 3}
llm = LLM(folder.name, speculative_config=drafter, **ARGUMENTS)
for requests, tokens in ((8, 1), (7, 8)):
    wanted = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
    llm.generate([{"prompt_token_ids": [5, 6]}] * requests, wanted, use_tqdm=False)
print("The engine has run to its end.")
