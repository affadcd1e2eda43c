"""Runs that check nothing, or not all that they were asked to, must not look green."""

import resource
import subprocess
from pathlib import Path

import pytest

from cgcheck.core.errors import BrokenRun
from cgcheck.planning.selection import Selection, Shard
from cgcheck.results.run import read_run
from cgcheck.results.stale import STALE, mark_stale
from tests.processes import CGCHECK, SOURCE, call, environment, finish, start, until
from tests.samples import case, run, saved

ONE_CASE = [*CGCHECK, "run", "-n0", "--mode", "eager", "--batch", "q1s13"]
BROAD = """[[known]]
backend = "TRITON_ATTN"
finding = ["capture-failed", "crash"]
reason = "x"
link = "https://example.org/{}"
vllm = ">=0"
"""
NO_TRITON_ATTN = """
import sys

class Broken:
    def find_spec(self, name, *_):
        if name == "vllm.v1.attention.backends.triton_attn":
            raise ImportError("undefined symbol: attend")

sys.meta_path.insert(0, Broken())
"""
NO_KERNELS = """
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

def register():
    TritonAttentionBackend.supports_combination = classmethod(lambda *_: "_C is not available")
"""


@pytest.fixture
def last(tmp_path, monkeypatch):
    """The folder of a run that passed."""
    monkeypatch.chdir(tmp_path)
    return saved(tmp_path / "results/latest", run(case()))


def refused_as_stale(cgcheck, cause):
    report, baseline = cgcheck("report"), cgcheck("baseline")
    assert (report[0], baseline[0]) == (3, 2)
    assert all("an earlier run" in text and cause in text for _, text in (report, baseline))


def test_a_run_that_is_killed_during_the_import_leaves_results_that_say_so(last, tmp_path, cgcheck):
    process = start(ONE_CASE, tmp_path)
    assert "importing vLLM" in process.stdout.readline()
    process.kill()
    finish(process)
    refused_as_stale(cgcheck, "stopped before its first case")
    (last / STALE).unlink()
    assert cgcheck("report")[0] == 0


def test_so_does_one_that_finds_no_gpu_and_the_next_run_clears_that(last, tmp_path, cgcheck):
    assert call([*ONE_CASE, "--require-gpu"], tmp_path)[0] == 3
    refused_as_stale(cgcheck, "no NVIDIA GPU")
    assert call(ONE_CASE, tmp_path)[0] == 0 and cgcheck("report")[0] == 0


def test_so_does_one_that_cannot_write_a_byte(last, tmp_path, cgcheck):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    command, env = [*ONE_CASE, "--capture=no"], environment()
    done = subprocess.run(command, env=env, preexec_fn=no_room, capture_output=True, text=True)
    assert done.returncode == 3 and f"cannot write into {last}" in done.stderr
    refused_as_stale(cgcheck, "is the disk full")


def test_where_no_file_can_be_made_the_last_results_are_set_aside(last, monkeypatch):
    def no_inode(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", no_inode)
    with pytest.raises(BrokenRun, match="No space left"):
        mark_stale(last)
    assert [path.name for path in last.iterdir()] == ["stale-results.json"]


def test_a_second_run_or_a_merge_into_a_folder_is_refused_while_the_first_lasts(tmp_path, cgcheck):
    first = start(ONE_CASE, tmp_path, environment("endless-wait-on-one-batch"))
    folder, shard = tmp_path / "results/latest", run(case(), selection=Selection(shard=Shard(0, 1)))
    try:
        until((folder / "results.json").exists)
        status, output = call(ONE_CASE, tmp_path)
        merged = cgcheck("merge", "-o", folder, saved(tmp_path / "shard", shard))
    finally:
        first.terminate()
        finish(first)
    assert (status, merged[0]) == (4, 2)
    assert all("another run is writing into" in text for text in (output, merged[1]))
    assert read_run(folder).incomplete.startswith("interrupted")


def test_a_plan_of_the_set_up_leaves_the_last_results_alone(last, tmp_path):
    before = {path: path.read_bytes() for path in last.iterdir()}
    assert call([*ONE_CASE, "--setup-plan"], tmp_path)[0] == 0
    assert {path: path.read_bytes() for path in last.iterdir()} == before


def test_known_failures_add_up_and_cannot_excuse_a_backend_that_never_starts(tmp_path, cgcheck):
    files = []
    for number, versions in enumerate((">=0", "<0.1")):
        (tmp_path / f"{number}.toml").write_text(BROAD.format(number).replace(">=0", versions))
        files.append(f"--known-failures={number}.toml")
    command = [*CGCHECK, "run", "-n0", "--engine", "llama/FULL", "--batch", "q1s5", *files]
    status, output = call(command, tmp_path, environment("sync-in-forward"))
    assert status == 3 and "1 known" in output and "entry 1 of 1.toml" in output
    assert "TRITON_ATTN was not checked" in output
    assert cgcheck("report", tmp_path / "results/latest")[0] == 3


def test_a_backend_whose_import_is_broken_breaks_the_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_TRITON_ATTN)
    status, output = call(ONE_CASE, tmp_path, environment(PYTHONPATH=f"{SOURCE}:{tmp_path}"))
    assert status == 3 and "TRITON_ATTN should run here, and cannot be loaded" in output
    assert "undefined symbol: attend" in output


def test_so_does_one_that_misses_its_kernels(tmp_path):
    (tmp_path / "no_kernels.py").write_text(NO_KERNELS)
    (info := tmp_path / "no_kernels-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: no-kernels\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nnone = no_kernels:register\n")
    status, output = call(ONE_CASE, tmp_path, environment(PYTHONPATH=f"{SOURCE}:{tmp_path}"))
    assert status == 3 and "cannot be loaded: _C is not available" in output


def test_a_backend_whose_constructor_is_not_implemented_breaks_the_run_with_the_cause(tmp_path):
    status, output = call(ONE_CASE, tmp_path, environment("backend-is-not-implemented"))
    assert status == 3 and "NotImplementedError: this kernel comes later" in " ".join(
        output.split()
    )
