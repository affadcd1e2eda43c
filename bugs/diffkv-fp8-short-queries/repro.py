"""TRITON_ATTN_DIFFKV: a crash with cudagraph_mode=NONE

It starts a tiny model with random weights, and exits with 0 once that runs to its end.
With --eager it runs without CUDA graphs. Written for vLLM 0.35.0.
"""

import json
import os
import random
import sys
import tempfile

os.environ.update(
    {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_V2_MODEL_RUNNER": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",
        "VLLM_HAS_FLASHINFER_CUBIN": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
    }
)
folder, rank = tempfile.TemporaryDirectory(), 0

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

CONFIG = {
    "architectures": ["MiMoV2FlashForCausalLM"],
    "model_type": "mimo_v2_flash",
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 192,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "v_head_dim": 128,
    "hybrid_layer_pattern": [0, 1],
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "sliding_window_size": 100,
    "add_swa_attention_sink_bias": True,
    "moe_layer_freq": [0, 0],
    "layernorm_epsilon": 1e-05,
}
ARGUMENTS = {
    "language_model_only": True,
    "dtype": "bfloat16",
    "attention_backend": "TRITON_ATTN_DIFFKV",
    "max_model_len": 8192,
    "max_num_seqs": 136,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 2147483648,
    "gpu_memory_utilization": 0.01,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "NONE",
        "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 136, 256],
    },
    "kernel_config": {
        "enable_flashinfer_autotune": False,
        "enable_cutedsl_warmup": False,
        "enable_jit_warmup": False,
        "moe_backend": "triton",
    },
    "enable_prefix_caching": False,
    "async_scheduling": False,
    "kv_cache_dtype": "fp8",
    "max_logprobs": -1,
}


@register_model_loader("drawn")
class DrawnWeights(BaseModelLoader):
    """Dummy weights are so small that attention would not matter."""

    def download_model(self, model_config):
        pass

    @torch.no_grad()
    def load_weights(self, model, model_config):
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            routes = name.endswith((".gate.weight", ".router.weight"))  # Rounding must not reroute.
            if routes or name.endswith("bias") or not weight.is_floating_point():
                weight.zero_()
            elif weight.dim() == 1 or name.endswith("A_log"):
                weight.fill_({"A": -0.05, "A_log": -3}.get(name.rpartition(".")[2], 1))
            else:
                gain = 1.5 if "q" in name.split(".")[-2] else 1
                weight.normal_(0, 0.5 if "embed" in name else gain * weight.shape[-1] ** -0.5)
        for part in model.modules():
            # Scaled up, the embeddings would drown the layers.
            if hasattr(part, "normalizer") and hasattr(part, "embed_tokens"):
                part.embed_tokens.weight.normal_(0, 0.5 / float(part.normalizer))


if "--eager" in sys.argv:
    ARGUMENTS["compilation_config"]["cudagraph_mode"] = "NONE"
os.mkdir(model := f"{folder.name}/{rank}")
with open(f"{model}/config.json", "w") as file:
    json.dump(CONFIG, file)
ARGUMENTS.update(model=model, load_format="drawn", skip_tokenizer_init=True)
llm = LLM(**ARGUMENTS)
config = llm.llm_engine.vllm_config
vocabulary, seeded = range(config.model_config.get_vocab_size()), random.Random(0)

# For each request, the step before which it arrives, its prompt tokens and its output tokens.
REQUESTS = [(0, 7, 2)]


def greedy(**more):
    return SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **more)


# As on a server, earlier requests have used the cache's blocks.
earlier = [{"prompt_token_ids": seeded.choices(vocabulary, k=2)} for _ in REQUESTS]
llm.generate(earlier, greedy(max_tokens=1), use_tqdm=False)

engine, outputs, step = llm.llm_engine, {}, 0
while True:
    for number, (arrival, prompt, tokens) in enumerate(REQUESTS):
        if arrival == step:
            ids = {"prompt_token_ids": seeded.choices(vocabulary, k=prompt)}
            engine.add_request(str(number), ids, greedy(max_tokens=tokens, logprobs=-1))
    if engine.has_unfinished_requests():
        outputs |= {int(output.request_id): output for output in engine.step()}
    elif step >= max(REQUESTS)[0]:
        break
    step += 1
print("The engine has run to its end.")
