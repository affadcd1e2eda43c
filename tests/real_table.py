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

from cgcheck.bugs.records import BUGS as RECORDS
from cgcheck.bugs.records import read_records
from cgcheck.core.errors import BadInput, choose
from cgcheck.core.finding import KINDS
from cgcheck.engine.config import takes_a_plain_cache
from cgcheck.planning.gpus import visible_gpus
from cgcheck.planning.matrix import read_matrix
from cgcheck.process import mps
from cgcheck.process.mps_keeper import PIPES
from cgcheck.results.run import read_run
from tests.fault_table import planted
from tests.faults.planted_faults.catalogue import EXPECTED
from tests.media_lines import (
    clip,
    granite_vision,
    line_with_images,
    line_with_model,
    moss_audio,
    siglip,
)
from tests.serve_lines import OFFLINE, SMALL, ServeLine, line_of, pooling_line

FOLDER = Path("results/real")
SETUPS = {entry.setup.name: entry.setup for entry in read_matrix(False, "nightly").entries}
SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
NARROW = {"max_num_seqs": 32}
EVICTING = {"kv_cache_memory_bytes": 1 << 25}
"""Less than a connector has on the CPU."""
IMAGES = replace(SETUPS["tower-compiled"], compilation={})
BREAKABLE = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
HEALTHY = {
    "defaults": (SMOLLM2, {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}),
    "dense": (SMOLLM2, NARROW),
    "tp2": ("llama", {"tensor_parallel_size": 2}),
    "pp2": ("llama", {"pipeline_parallel_size": 2}),
    "connector": ("llama", {"kv_offloading_size": 1, **EVICTING}),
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
    "images": ("tower-compiled", {}),
    "whisper": (WHISPER, NARROW),
    "embedding": (EMBEDDER, {}),
    "reranker": (RERANKER, {}),
}
"""A name with a slash has real weights. Any other is a setup of the matrix, with drawn ones."""
BUGS = {
    "flash-attn-heads-of-64": (SMOLLM2, {"compilation_config": {"cudagraph_mode": "FULL"}}),
    "bert-token-types": (RERANKER, {}),
    "recurrent-placeholder-drafts": ("qwen-mtp", {"gdn_prefill_backend": "triton"}),
    "moss-audio-deepstack": (moss_audio, {}),
    "granite-vision-deepstack": (granite_vision, {}),
    "clip-image-embeddings": (clip, {}),
    "siglip-breakable": (siglip, {}),
}
"""A function writes a tiny model of its own."""
FAULTS = [name for name, expected in EXPECTED.items() if not expected.bug]
UNSEEN = {
    "changes no real row": (
        "backend-silently-swapped",
        "dflash-keeps-the-context-slots-of-padding",
        "dummy-run-keeps-slots",
        "eager-repeat-replays-a-graph",
        "idle-drafter-keeps-its-slots",
        "local-lengths-keep-their-padding-rows",
        "longest-drafts-hide-the-other-graphs",
        "padding-marker-used-as-slot",
        "padding-requests-keep-their-lengths",
        "padding-rows-save-their-hidden-states-before-the-first-token",
        "placeholder-drafts-count-as-a-prompt",
        "prefill-taken-for-decode",
    ),
    "is as wrong in a plain prefill": (
        "attention-s-output-skips-its-adapter",
        "chunks-twice-as-long",
        "embedded-prompts-end-one-token-early",
        "scale-off-by-a-tenth",
    ),
    "is as wrong when a request with an image or audio comes alone": (
        "decodes-forget-their-images",
        "decodes-write-the-cached-audio",
    ),
    "is in an encoder's own graph": ("tower-graphs-keep-the-image-bounds-of-their-capture",),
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


def published(model, models, options, variables=OFFLINE):
    model = str(models / model.partition("/")[2]) if models else model
    return ServeLine(model, SMALL | {"kv_cache_memory_bytes": 1 << 32} | options, variables)


def line_with_fault(name, models):
    expected, (setup, _, graphs) = EXPECTED[name], EXPECTED[name].engine.partition("/")
    setup, graphs = SETUPS[setup], graphs or "FULL_AND_PIECEWISE"
    named = not setup.recurrent and takes_a_plain_cache(expected.backend)
    backend = expected.backend if named else None
    if setup.name == "whisper":  # The setup has no processor for audio.
        line = published(WHISPER, models, NARROW | {"attention_backend": backend})
    elif setup.kind.pooling:
        line = pooling_line(setup, FOLDER / name / "model", graphs)
    elif setup.images:
        line = line_with_images(setup if setup.tower else IMAGES, FOLDER / name / "model", graphs)
    else:
        line = line_of(setup, backend, graphs)
    if setup.recurrent and not setup.vllm_scheduler:  # A prefix cache changes the builder's path.
        line = line.changed(enable_prefix_caching=bool(setup.options.get("enable_prefix_caching")))
    if "kv_transfer_config" in setup.options:
        line = line.changed(**EVICTING)
    variables = line.variables | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # It saves an import.
    return line._replace(variables=variables, patches=(name, *line.patches))


def line_for(name, models):
    if name in FAULTS:
        return line_with_fault(name, models)
    model, options = (HEALTHY | BUGS)[name]
    record = read_records().get(RECORDS / name)
    variables = OFFLINE | (BREAKABLE if record and "breakable graphs" in record.takes else {})
    if callable(model):
        short = replace(SETUPS["llama"].limits, max_model_len=64, **NARROW)
        setup = replace(SETUPS["llama"], limits=short)
        return line_with_model(model, setup, FOLDER / name / "model")._replace(variables=variables)
    if "/" in model:
        return published(model, models, options, variables)
    setup = SETUPS[model]
    setup = replace(setup, limits=replace(setup.limits, max_model_len=4096, **NARROW))
    line = line_with_images(setup, FOLDER / name / "model") if setup.images else line_of(setup)
    return line.changed(**options)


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


def sharing_the_gpu(name, line, scratch):
    """Without MPS, processes take turns on a GPU, and a rank spends its turn waiting for its peer.

    Ranks get an MPS server of their own, since they can deadlock beside others' kernels. Pipeline
    stages deadlock even there. Other faulty servers get none, since a crash stops all clients.
    """
    private, stages = "ranks-share-a-gpu" in line.patches, "pipeline_parallel_size" in line.options
    if stages or not (mps.is_available() and (private or name in HEALTHY)):
        return line
    server = mps.server_for(Path(scratch), visible_gpus()[0].uuid, private)
    own = {PIPES: str(server.folder)} if server else {}
    return line._replace(variables=line.variables | own)


def try_server(name, line, steps, scratch):
    line = sharing_the_gpu(name, line, scratch)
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
    weights = "drawn" if "max_model_len" in line.options else "real"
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
