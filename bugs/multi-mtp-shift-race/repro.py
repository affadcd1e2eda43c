"""Runs the kernel that shifts MTP's input tokens, many times over the same input.

It needs only vLLM and a GPU, and exits with 0 if every shift is right.
"""

import sys

import torch
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import _shift_input_ids_kernel

REQUESTS, TOKENS, LAUNCHES = 32, 250, 20_000


def numbers(*limits):
    return torch.arange(*limits, dtype=torch.int32, device="cuda")


tokens, requests = numbers(REQUESTS * TOKENS), numbers(REQUESTS)
starts = numbers(0, REQUESTS * TOKENS + 1, TOKENS)
lasts = (starts[1:] - 1).long()
drafts = starts[1:].long()  # Each continues its request's count, so a right shift adds 1.
# Other work on the GPU parts the warps, and a cold cache delays some of their loads.
other, matrix = torch.cuda.Stream(), torch.ones(1 << 24, device="cuda")
wrong = {}
for busy in (False, True):
    count = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(LAUNCHES):
        shifted = tokens.clone()
        if busy:
            with torch.cuda.stream(other):
                matrix.sin_()
        _shift_input_ids_kernel[(REQUESTS,)](
            shifted, requests, starts, lasts, drafts, BLOCK_SIZE=1024
        )
        count += (shifted != tokens + 1).any()
    wrong[busy] = int(count)
    where = "a busy" if busy else "an idle"
    print(f"On {where} GPU, {wrong[busy]:,} of {LAUNCHES:,} launches leave a wrong token.")
sys.exit(any(wrong.values()))
