"""Starts a tiny Dots3 with dummy weights. It needs only vLLM, and exits with 0 once that works."""

import json
import os
import tempfile

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_DEEP_GEMM_WARMUP="skip",
    VLLM_TRITON_FORCE_FIRST_CONFIG="1",
)

from vllm import LLM, SamplingParams

CONFIG = {
    "architectures": ["Dots3NoteForCausalLM"],
    "model_type": "dots3_note",
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "first_k_dense_replace": 2,
    "n_routed_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window_size": 100,
    "apply_mla_qkv_lora_rescale": False,
    "attention_gate_type": "headwise",
    "swa_attention_gate_type": "headwise",
    "swa_num_attention_heads": 16,
    "swa_q_lora_rank": 256,
    "swa_kv_lora_rank": 1024,
    "swa_qk_nope_head_dim": 192,
    "swa_qk_rope_head_dim": 64,
    "swa_v_head_dim": 128,
    "swa_rope_theta": 10000.0,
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
with open(f"{folder.name}/added_tokens.json", "w") as file:
    json.dump({"<|imgpad|>": 511}, file)
llm = LLM(folder.name, load_format="dummy", language_model_only=True, **ARGUMENTS)
llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=2, detokenize=False))
print("The engine has run to its end.")
