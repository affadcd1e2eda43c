"""Observes vLLM's own `LLM`, with its scheduler and its sampler, and prints what was seen."""

import contextlib
import itertools
import os
import sys
from collections import defaultdict
from pathlib import Path

import msgspec

from cgcheck.engine.entry import preload

preload(emulated=True)

from vllm import LLM, SamplingParams  # noqa: E402
from vllm.v1.worker.gpu.model_runner import GPUModelRunner  # noqa: E402

from cgcheck.engine.observe.patches import observe  # noqa: E402

model, observed = sys.argv[1], sys.argv[2] == "observed"
GPUModelRunner._dummy_sampler_run = lambda *args, **kwargs: None  # It crashes the interpreter.
recorder = observe(emulated=True) if observed else None
llm = LLM(
    model,
    dtype="float32",
    skip_tokenizer_init=True,
    max_model_len=32,
    max_num_seqs=2,
    max_num_batched_tokens=32,
    kv_cache_memory_bytes=1 << 20,
    compilation_config={
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [2],
        "custom_ops": ["none"],
    },
    kernel_config={"enable_jit_warmup": False},
)
steps, numbers = [], defaultdict(itertools.count().__next__)
with (
    recorder.following(steps.append, numbers.__getitem__) if recorder else contextlib.nullcontext()
):
    greedy = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, greedy, use_tqdm=False)
Path("seen.json").write_bytes(msgspec.json.encode([output.outputs[0].token_ids, steps]))
os._exit(0)
