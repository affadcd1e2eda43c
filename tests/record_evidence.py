"""Records the evidence under tests/evidence/. Needs a GPU: python -m tests.record_evidence"""

import contextlib
import gzip
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from cgcheck.core.spec import EngineSpec
from cgcheck.planning.gpus import visible_gpus
from cgcheck.planning.host import launch_vllm
from cgcheck.planning.matrix import read_matrix
from cgcheck.process.engine_slot import EngineSlot
from cgcheck.scenarios.scenario import short_form

HERE = Path(__file__).parent
STEPS = ["q1s30_q1s700_q1s300", "q1s31_q1s701_q1s301"]
DEFAULT = "FULL_AND_PIECEWISE"
RECORDINGS = {
    "": [
        ("FLEX_ATTENTION", "llama", DEFAULT),
        ("FLASHINFER", "wrappers", DEFAULT),
        ("FLASH_ATTN", "llama", "FULL"),
        ("FLASHMLA", "mla", DEFAULT),
        ("TRITON_ATTN", "window", "FULL"),
        ("TRITON_MLA", "mla-fp8", DEFAULT),
    ],
    "flex-fresh-buffers": [("FLEX_ATTENTION", "llama", DEFAULT)],
    "cloned-seq-lens": [("TRITON_ATTN", "llama", DEFAULT), ("TRITON_ATTN", "llama", "PIECEWISE")],
    "newest-key-dropped": [("TRITON_ATTN", "llama", "NONE")],
    "scale-off-by-a-tenth": [("TRITON_ATTN", "llama", "NONE")],
    "sync-in-forward": [("TRITON_ATTN", "llama", "FULL")],
    "fp8-graph-off-by-a-tenth": [("TRITON_ATTN", "fp8", DEFAULT)],
    "padding-marker-used-as-slot": [("TRITON_ATTN", "llama", DEFAULT)],
    "cache-write-depends-on-padding": [("TRITON_ATTN", "llama", DEFAULT)],
    "stale-scale-outside-the-metadata": [("TRITON_ATTN", "llama", DEFAULT)],
}


def record(folder, launcher, fault, backend, setup, graphs):
    setups = {row.setup.name: row.setup for row in read_matrix(False, "nightly").entries}
    spec = EngineSpec(backend, setups[setup], graphs)
    scenario = short_form(None, STEPS)
    gpu = visible_gpus()[0]
    engine = EngineSlot(launcher, [gpu.id], patience=120)
    evidence = engine.run(spec, scenario)
    engine.close()
    if evidence.failure:
        evidence.failure = msgspec.structs.replace(evidence.failure, log="")
    recording = {"device": gpu.name, "engine": spec, "scenario": scenario, "evidence": evidence}
    name = f"{fault or 'healthy'}.{backend}.{graphs}.json.gz"
    (folder / name).write_bytes(gzip.compress(msgspec.json.encode(recording), mtime=0))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = f"{HERE / 'faults'}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
    jobs = []
    with contextlib.ExitStack() as launchers, ThreadPoolExecutor(16) as pool:
        for fault, engines in RECORDINGS.items():
            os.environ["PLANTED_FAULT"] = fault
            launcher = launchers.enter_context(launch_vllm(emulated=False))
            jobs += [pool.submit(record, folder, launcher, fault, *e) for e in engines]
    for job in jobs:
        job.result()


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else HERE / "evidence")
