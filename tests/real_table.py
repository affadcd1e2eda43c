"""`make real`: `cgcheck diagnose --real` on a GPU, with healthy servers, bugs and faults.

python -m tests.real_table [--steps N] [--models DIR] [-n N] [healthy | bugs | faults | NAME ...]
"""

import argparse
import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from msgspec.structs import replace

from cgcheck.core.errors import BadInput, choose
from cgcheck.core.finding import KINDS
from cgcheck.engine.config import takes_a_plain_cache
from cgcheck.planning.gpus import visible_gpus
from cgcheck.planning.matrix import read_matrix
from cgcheck.process import mps
from cgcheck.process.mps_keeper import PIPES
from cgcheck.results.run import read_run
from tests.fault_table import planted
from tests.faults.planted_faults.catalogue import EXPECTED, PATCHES
from tests.serve_lines import OFFLINE, SMALL, ServeLine, line_of, line_with_images

FOLDER = Path("results/real")
SETUPS = {entry.setup.name: entry.setup for entry in read_matrix(False, "nightly").entries}
SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
NARROW = {"max_num_seqs": 32}
BREAKABLE = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
HEALTHY = {
    "defaults": (SMOLLM2, {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}),
    "dense": (SMOLLM2, NARROW),
    "tp2": ("llama", {"tensor_parallel_size": 2}),
    "pp2": ("llama", {"pipeline_parallel_size": 2}),
    "connector": ("llama", {"kv_offloading_size": 1, "kv_cache_memory_bytes": 1 << 26}),
    "mla": ("mla", {"attention_backend": "TRITON_MLA"}),
    "hybrid": ("mamba-defaults", {}),
    "dp2": ("dp2", {}),
    "experts": ("experts", {}),
    "mtp": ("mtp", {}),
    "multi-mtp": ("multi-mtp", {}),
    "eagle3": ("eagle3", {}),
    "dspark": ("dspark", {}),
    "fp8": ("fp8", {}),
    "invariant": ("invariant", {}),
    "lora": ("lora", {}),
    "images": ("llama", {}),
    "whisper": (WHISPER, NARROW),
    "embedding": (EMBEDDER, {}),
    "reranker": (RERANKER, {}),
}
"""A name with a slash has real weights. Any other is a setup of the matrix, with drawn ones."""
BUGS = {
    "flash-attn-heads-of-64": (SMOLLM2, {"compilation_config": {"cudagraph_mode": "FULL"}}),
    "bert-token-types": (RERANKER, {}),
    "recurrent-placeholder-drafts": ("qwen-mtp", {"gdn_prefill_backend": "triton"}),
}
FAULTS = [
    name
    for name, expected in EXPECTED.items()
    if not (expected.bug or PATCHES[name].__module__.endswith(".kinds"))
]
"""The setups of other kinds of model have no tokenizer or processor, which their servers need."""
UNSEEN = {
    "changes no real row": (
        "backend-silently-swapped",
        "dflash-keeps-the-context-slots-of-padding",
        "dummy-run-keeps-slots",
        "eager-repeat-replays-a-graph",
        "idle-drafter-keeps-its-slots",
        "longest-drafts-hide-the-other-graphs",
        "padding-marker-used-as-slot",
        "padding-requests-keep-their-lengths",
        "placeholder-drafts-count-as-a-prompt",
        "prefill-taken-for-decode",
    ),
    "is as wrong in a plain prefill": (
        "attention-s-output-skips-its-adapter",
        "chunks-twice-as-long",
        "scale-off-by-a-tenth",
    ),
    "stays within rounding": (
        "cache-write-depends-on-padding",
        "drafter-scales-over-padding-rows",
        "masked-entries-not-quite-zero",
        "queries-scaled-per-tensor",
        "scale-frozen-behind-other-splits",
        "scale-frozen-within-the-tolerance",
        "stale-scale-behind-other-splits",
        "stale-scale-between-the-pieces",
        "stale-scale-outside-the-metadata",
    ),
    "needs leftovers that the traffic does not leave": ("scale-taken-over-padding-rows",),
    "changes only the drafts": (
        "assistant-attends-to-the-keys-of-rejected-drafts",
        "drafter-goes-on-from-rejected-drafts",
        "skipped-drafts-skip-the-cache-too",
    ),
    "needs steps that overlap": (
        "latent-builder-rewrites-a-pinned-buffer",
        "pinned-buffer-rewritten",
    ),
    "needs a sleep, a reload or a temperature": (
        "draft-graphs-sample-with-the-seeds-of-their-capture",
        "padding-rows-cache-draft-logits",
        "reload-leaves-graphs-an-old-weight",
        "waking-makes-new-input-buffers",
    ),
}
"""By a row of the manual's table, the faults that `--real` cannot see."""


def llava(name, graphs=None):
    """The matrix's own models with images have no processor, which a server needs."""
    return line_with_images(SETUPS["llama"], FOLDER / name / "model", graphs)


def line_for(name, models):
    if name == "images":
        return llava(name).changed(**NARROW)
    if name in FAULTS:
        expected, (setup, _, graphs) = EXPECTED[name], EXPECTED[name].engine.partition("/")
        setup = SETUPS[setup]
        named = not (setup.recurrent or setup.fixed_backends) and takes_a_plain_cache(
            expected.backend
        )
        backend = expected.backend if named else None
        graphs = graphs or "FULL_AND_PIECEWISE"
        line = llava(name, graphs) if setup.images else line_of(setup, backend, graphs)
        line.variables["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # It saves an import of vLLM.
        return line._replace(patches=(name, *line.patches))
    model, options = (HEALTHY | BUGS)[name]
    if "/" in model:
        model = str(models / model.partition("/")[2]) if models else model
        variables = OFFLINE | (BREAKABLE if name == "bert-token-types" else {})
        return ServeLine(model, SMALL | {"kv_cache_memory_bytes": 1 << 32} | options, variables)
    setup = SETUPS[model]
    setup = replace(setup, limits=replace(setup.limits, max_model_len=4096, **NARROW))
    return line_of(setup).changed(**options)


def diagnose(name, line, options):
    """A planted fault fails every line, so its diagnosis ends with the first verdict."""
    (folder := FOLDER / name).mkdir(parents=True, exist_ok=True)
    (results := folder / "results.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "cgcheck", "diagnose", "--real", f"--results={folder}"]
    with (folder / "output.log").open("w") as log:
        process = subprocess.Popen(
            [*command, *options, "--", *line.words],
            env=planted("+".join(line.patches)) | line.variables,
            stdout=log,
            stderr=log,
        )
    while name in FAULTS and process.poll() is None and not results.exists():
        time.sleep(0.2)
    if name in FAULTS:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        process.send_signal(signal.SIGINT)
    process.wait()
    return read_run(folder), (folder / "output.log").read_text()


def sharing_the_gpu(line, scratch):
    """Without MPS, servers take turns on a GPU. With it, one server's ranks can deadlock."""
    if "ranks-share-a-gpu" in line.patches or not mps.is_available():
        return line
    server = mps.server_for(Path(scratch), visible_gpus()[0].uuid)
    own = {PIPES: str(server.folder)} if server else {}
    return line._replace(variables=line.variables | own)


def try_server(name, line, steps, scratch):
    if name in HEALTHY:  # A crash would stop all clients of an MPS server.
        line = sharing_the_gpu(line, scratch)
    began, steps = time.monotonic(), steps if name in HEALTHY and name != "defaults" else 0
    run, output = diagnose(name, line, [f"--steps={steps}", "--seed=0"])
    kinds = sorted({f.kind for case in run.cases for f in case.findings}, key=KINDS.index)
    workers = len({case.engine for case in run.cases}) or 1
    seen = sum(case.steps for case in run.cases) // workers
    if name in BUGS:
        named = any(bug.name == name for case in run.cases for bug in case.bugs)
        outcome = "named and avoided" if named and "This line passes" in output else "MISSED"
    elif run.incomplete and not kinds:
        outcome = "BROKEN RUN"
    elif name in HEALTHY or not EXPECTED[name].kind:
        outcome = "FALSE ALARM" if kinds else "passes"
    else:
        why = next((why for why, names in UNSEEN.items() if name in names), "")
        outcome = "caught" if kinds else f"not seen: {why}" if why else "MISSED"
    weights = "real" if "/" in (HEALTHY | BUGS).get(name, [""])[0] else "drawn"
    return name, weights, outcome, f"{seen:,}", ", ".join(kinds), f"{time.monotonic() - began:.0f}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10_000, help="of each healthy server")
    parser.add_argument("--models", type=Path, help="a folder with the published models")
    parser.add_argument("-n", type=int, default=6, help="servers at once")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    groups = {"healthy": HEALTHY, "bugs": BUGS, "faults": FAULTS}
    try:
        given = [choose("server", n, [*groups, *HEALTHY, *BUGS, *FAULTS]) for n in options.names]
    except BadInput as error:
        sys.exit(str(error))
    names = [name for each in given or groups for name in groups.get(each, [each])]
    print("| Server | Weights | Outcome | Steps | Findings | Seconds |\n|---|---|---|--:|---|--:|")
    good = True
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, ThreadPoolExecutor(options.n) as pool:
        lines = ((name, line_for(name, options.models)) for name in names)
        tried = {pool.submit(try_server, *each, options.steps, scratch): each[0] for each in lines}
        for done in as_completed(tried):
            error = done.exception()
            line = (tried[done], "", "BROKEN RUN", "", repr(error), "") if error else done.result()
            print("|", " | ".join(line), "|", flush=True)
            good &= not line[2].isupper()
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
