"""`make watch-faults`: real servers on a GPU under `cgcheck watch`, healthy and with a fault.

python -m tests.watch_table [--steps N] [NAME ...]
"""

import argparse
import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.server import serving, serving_on_two_nodes
from cgcheck.core.errors import BadInput, choose
from cgcheck.engine.models.folders import model_folder
from cgcheck.planning.matrix import read_matrix
from cgcheck.results.run import read_run
from tests.fault_table import planted
from tests.faults.planted_faults.catalogue import EXPECTED

FOLDER = Path("results/watch-faults")
HEALTHY = {
    "FLASH_ATTN": "llama",
    "FLASHINFER": "llama",
    "TRITON_ATTN": "llama",
    "FLASHMLA": "mla",
    "FLASH_ATTN_MLA": "mla",
}
RANKS = "tp2"
FAULTS = ("cloned-seq-lens", "repacked-block-table", "workspace-grows-after-capture")
CLIENTS = 12
MODELS = {entry.setup.name: entry.setup.model for entry in read_matrix(emulated=False).entries}


def prompt(rng):
    return [rng.randrange(3, 500) for _ in range(rng.choice([1, 5, 30, 120, 400]))]


def one_at_a_time(server):
    """The batches are then the same in every run, and so are the tokens."""
    rng = random.Random(0)
    return [server.complete([prompt(rng)], 40) for _ in range(6)]


def traffic(server, steps):
    """Each client alone would take so many steps. They pause, so the batch's size varies."""

    def client(seed):
        rng, left = random.Random(seed), steps // (1 + seed)
        while left > 0:
            left -= len(server.complete([prompt(rng)], rng.randint(1, 200))[0])

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))


def try_server(name, steps):
    fault = name if name in FAULTS else ""
    backend = EXPECTED[fault].backend if fault else {RANKS: "FLASH_ATTN"}.get(name, name)
    serve, ranks = (serving_on_two_nodes, 2) if name == RANKS else (serving, 1)
    # Ranks that share a GPU wait out a time slice at each of a layer's collectives.
    model = MODELS[HEALTHY[backend]] | ({"num_hidden_layers": 1} if ranks > 1 else {})
    arguments = [
        *(str(model_folder(model)), f"--attention-backend={backend}"),
        *("--max-num-seqs=16", "--max-model-len=1024", "--gpu-memory-utilization=0.01"),
        f"--kv-cache-memory-bytes={1 << 28}",
    ]
    with contextlib.ExitStack() as stack:
        watched, *plain = [
            stack.enter_context(
                serve(arguments, FOLDER / name / how, how == "watched", planted(fault))
            )
            for how in ("watched", "plain")[: 1 if fault else 2]
        ]
        # A fault may kill its server, even in the warm-up.
        with contextlib.suppress(*(OSError, RuntimeError) * bool(fault)):
            for server in (watched, *plain):
                server.wait_until_ready()
            tokens = [one_at_a_time(server) for server in (watched, *plain)]
            traffic(watched, min(steps, 2000) if fault else steps)
    run = read_run(FOLDER / name / "watched")
    kinds = sorted({finding.kind for case in run.cases for finding in case.findings})
    seen, status = sum(case.steps for case in run.cases) // ranks, watched.process.returncode
    if fault:
        outcome = "caught" if EXPECTED[fault].kind in kinds and status == 1 else "MISSED"
    elif kinds or run.incomplete or seen < steps:
        outcome = "FALSE ALARM" if kinds else "BROKEN RUN"
    else:
        outcome = "passes" if tokens[0] == tokens[1] else "OTHER TOKENS"
    return name, outcome, f"{seen:,}", ", ".join(kinds)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("names", nargs="*")
    options, every = parser.parse_args(), [*HEALTHY, RANKS, *FAULTS]
    try:
        names = [choose("server", name, every) for name in options.names] or every
    except BadInput as error:
        sys.exit(str(error))
    print("| Server | Outcome | Steps | Findings |\n|---|---|--:|---|")
    good = True
    with ThreadPoolExecutor(len(names)) as pool:
        tried = {pool.submit(try_server, name, options.steps): name for name in names}
        for done in as_completed(tried):
            error = done.exception()
            line = (tried[done], "BROKEN RUN", "", repr(error)) if error else done.result()
            print("|", " | ".join(line), "|", flush=True)
            good &= line[1].islower()
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
