"""FLASH_ATTN: a crash with cudagraph_mode=NONE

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
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_MAX_NCHANNELS": "2",
        "NCCL_NVLS_ENABLE": "0",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
        "VLLM_USE_DIRECT_DCP_A2A": "0",
        "VLLM_USE_DIRECT_DCP_Q_GATHER": "0",
        "VLLM_USE_DIRECT_DCP_KV_GATHER": "0",
    }
)
folder, rank = tempfile.TemporaryDirectory(), 0
running = set()
for number in range(2):
    if not (child := os.fork()):
        rank = number
        break
    running.add(child)
else:  # The ranks would wait for one that has died.
    status = 0
    while running and status in (0, 2):
        child, ended = os.wait()
        running.remove(child)
        status = os.waitstatus_to_exitcode(ended) or status
    for child in running:
        os.kill(child, 9)
    sys.exit(status)

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 96,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
}
ARGUMENTS = {
    "dtype": "bfloat16",
    "attention_backend": "FLASH_ATTN",
    "max_model_len": 8192,
    "max_num_seqs": 136,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 2147483648,
    "gpu_memory_utilization": 0.01,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "NONE",
        "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 136, 256],
        "pass_config": {"fuse_allreduce_rms": False},
    },
    "kernel_config": {
        "enable_flashinfer_autotune": False,
        "enable_cutedsl_warmup": False,
        "enable_jit_warmup": False,
        "moe_backend": "triton",
    },
    "distributed_executor_backend": "external_launcher",
    "disable_custom_all_reduce": True,
    "enable_prefix_caching": True,
    "async_scheduling": False,
    "tensor_parallel_size": 2,
    "decode_context_parallel_size": 2,
    "block_size": 16,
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


# With NCCL 2.30, the ranks can share a GPU.
gpu = rank % max(1, torch.cuda.device_count())
os.environ.update(RANK=str(rank), LOCAL_RANK=str(gpu))
ExecutorWithExternalLauncher._distributed_args = lambda _: (
    f"file://{folder.name}/store",
    rank,
    gpu,
)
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
REQUESTS = [(0, 8, 2)]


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
