"""`make bench-watch`: the time of a decode step under `cgcheck watch`, beside a server without."""

import argparse
import json
import statistics
import time
from pathlib import Path

from benchmarks.server import Server, serving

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
_SHORT, _LONG = 20, 220


def step_seconds(server: Server, requests: int) -> float:
    """The difference of two lengths leaves the prefill and the client's own time out."""
    prompts, times = [[5 + n] * 32 for n in range(requests)], []
    for tokens in (_SHORT, _LONG):
        began = time.perf_counter()
        server.complete(prompts, tokens)
        times.append(time.perf_counter() - began)
    return (times[1] - times[0]) / (_LONG - _SHORT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vllm serve.")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    options, flags = parser.parse_known_args()
    (model := FOLDER / "model").mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(LLAMA_8B))
    memory = [f"--kv-cache-memory-bytes={4 << 30}", "--gpu-memory-utilization=0.1"]
    arguments = [str(model), "--load-format=dummy", "--max-num-seqs=64", *memory, *flags]
    with (
        serving(arguments, FOLDER / "plain", watched=False) as plain,
        serving(arguments, FOLDER / "watched", watched=True) as watched,
    ):
        for server in (plain, watched):
            server.wait_until_ready()
            server.complete([[5]], _SHORT)
        print("| Requests | Unwatched | Watched | More |\n|--:|--:|--:|--:|")
        for requests in (1, 32):
            rounds = [
                [step_seconds(server, requests) for server in (plain, watched)]
                for _ in range(options.rounds)
            ]
            without, under = map(statistics.median, zip(*rounds, strict=True))
            cells = f"{1000 * without:.3f} ms | {1000 * under:.3f} ms | {under / without - 1:.1%}"
            print(f"| {requests} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
