"""`make bench-watch`: a server's time for a step under `cgcheck watch`, with and without reruns."""

import argparse
import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

from benchmarks.server import Server, serving
from cgcheck.core.watching import DEFAULT_OUTPUTS
from cgcheck.results.run import read_run

FOLDER = Path("results/bench-watch")
LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
}
WAYS = {"unwatched": None, "watched": (), "outputs": ("--outputs",), "every": ("--outputs=1",)}
_SHORT, _COMPARED = 20, 100


def step_seconds(server: Server, requests: int) -> float:
    """The difference of two lengths leaves the prefill out. It has one rerun on average."""
    prompts, times = [[5 + n] * 32 for n in range(requests)], []
    for tokens in (_SHORT, _SHORT + DEFAULT_OUTPUTS):
        began = time.perf_counter()
        server.complete(prompts, tokens)
        times.append(time.perf_counter() - began)
    return (times[1] - times[0]) / DEFAULT_OUTPUTS


def tokens_of(server: Server) -> list[list[list[int]]]:
    """One request at a time, so that the batches are the same on each server."""
    return [server.complete([list(range(1000, 1000 + n))], _COMPARED) for n in (3, 40, 300)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vllm serve.")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--model", help="default: a Llama of 8B with vLLM's dummy weights")
    options, flags = parser.parse_known_args()
    (llama := FOLDER / "model").mkdir(parents=True, exist_ok=True)
    (llama / "config.json").write_text(json.dumps(LLAMA_8B))
    model = [options.model] if options.model else [str(llama), "--load-format=dummy"]
    memory = [f"--kv-cache-memory-bytes={5 << 30}", "--gpu-memory-utilization=0.01"]
    arguments = [*model, "--max-num-seqs=32", *memory, *flags]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                serving(arguments, FOLDER / name, how is not None, options=how or ())
            )
            for name, how in WAYS.items()
        ]
        for server in servers:
            server.wait_until_ready()
        plain, *watched = map(tokens_of, servers)
        print("| Requests | Unwatched | Watched | With `--outputs` |\n|--:|--:|--:|--:|")
        for requests in (1, 32):
            rounds = [
                [step_seconds(s, requests) for s in servers[:3]] for _ in range(options.rounds)
            ]
            without, *under = map(statistics.median, zip(*rounds, strict=True))
            cells = (f"{1000 * each:.3f} ms ({each / without - 1:+.1%})" for each in under)
            print(f"| {requests} | {1000 * without:.3f} ms | {' | '.join(cells)} |", flush=True)
    reruns = sum(case.reruns for case in read_run(FOLDER / "every").cases)
    if not reruns or any(tokens != plain for tokens in watched):
        sys.exit(f"With {reruns} reruns, the watched servers have not shown the same tokens.")
    print(f"All give the same tokens, also the one that reran each of its {reruns} graph steps.")


if __name__ == "__main__":
    main()
