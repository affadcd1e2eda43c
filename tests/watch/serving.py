"""Generates with vLLM's own `LLM` on the emulated platform, and writes the tokens down."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from harness.engine.entry import preload

preload(emulated=True)

from vllm import LLM, SamplingParams  # noqa: E402
from vllm.v1.worker.gpu.model_runner import GPUModelRunner  # noqa: E402

model, graphs, *more = sys.argv[1:]
GPUModelRunner._dummy_sampler_run = lambda *args, **kwargs: None  # It crashes the interpreter.
llm = LLM(
    model,
    dtype="float32",
    skip_tokenizer_init=True,
    max_model_len=48,
    max_num_seqs=4,
    max_num_batched_tokens=16,
    kv_cache_memory_bytes=1 << 20,
    compilation_config={
        "mode": 0,
        "cudagraph_mode": graphs,
        "cudagraph_capture_sizes": [2, 4],
        "custom_ops": ["none"],
    },
    kernel_config={"enable_jit_warmup": False},
)
prompts = [{"prompt_token_ids": [417] * length} for length in (3, 14, 2)]
greedy = [
    SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    for tokens in (6, 4, 2)
]
outputs = llm.generate(prompts, greedy, use_tqdm=False)
Path("tokens.json").write_text(json.dumps([output.outputs[0].token_ids for output in outputs]))
if more == ["killed"]:
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)
