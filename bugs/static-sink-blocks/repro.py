"""Sends the same prompt to a tiny Pangu with static sinks, before and after another request.

It needs only vLLM, and exits with 0 once both get the same log-probabilities.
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

import torch
from transformers import AutoConfig, PretrainedConfig
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

CONFIG = {
    "architectures": ["PanguProMoEV2ForCausalLM"],
    "model_type": "PanguProMoE",
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 192,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "qk_nope_dim": 128,
    "qk_rope_dim": 64,
    "v_channels": 128,
    "param_sink_number": 128,
    "param_sink_with_value": True,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-06,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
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
ALLOWED = 0.05


class PanguConfig(PretrainedConfig):
    """Stands in for the class in the checkpoint's own code."""

    model_type = CONFIG["model_type"]


@register_model_loader("drawn")
class DrawnWeights(BaseModelLoader):
    """Dummy weights are so small that attention would not matter."""

    def download_model(self, model_config):
        pass

    @torch.no_grad()
    def load_weights(self, model, model_config):
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            if name.endswith((".gate.weight", "bias")):  # Rounding must not reroute.
                weight.zero_()
            elif weight.dim() == 1:
                weight.fill_(1)
            else:
                weight.normal_(
                    0, 1 if "embed" in name or "sink" in name else weight.shape[-1] ** -0.5
                )
        model.model.post_weight_load()


def logprobs(prompt):
    greedy = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
    rows = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
    return torch.tensor([row[token].logprob for token, row in rows])


AutoConfig.register(PanguConfig.model_type, PanguConfig)
folder = tempfile.TemporaryDirectory()
with open(f"{folder.name}/config.json", "w") as file:
    json.dump(CONFIG, file)
llm = LLM(folder.name, load_format="drawn", **ARGUMENTS)

prompt, other = (random.Random(length).choices(range(512), k=length) for length in (12, 200))
before = logprobs(prompt)
logprobs(other)
difference = float((logprobs(prompt) - before).abs().max())
print(f"After another request, the prompt's log-probabilities differ by up to {difference:.3f}.")
sys.exit(not difference <= ALLOWED)
