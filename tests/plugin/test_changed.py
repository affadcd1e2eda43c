"""`--changed`, on a git checkout of the installed vLLM."""

import subprocess

import pytest

from benchmarks.conditions import vllm_checkout
from cgcheck.results.run import read_run
from tests.processes import CGCHECK, SOURCE, call, environment

TINY = ["--engine-arg=max_num_seqs=1", "--engine-arg=max_model_len=8"]
RUN = [*CGCHECK, "run", "-n0", "--profile=nightly", *TINY]
BOTH = ["--engine=TRITON_ATTN/llama/NONE", "--engine=SHORT_CONV/lfm"]


def git(folder, *arguments):
    who = "-c", "user.name=test", "-c", "user.email=test@example.org"
    done = subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode().strip()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It has the checkout, and a whole run of two engines as its baseline."""
    folder = tmp_path_factory.mktemp("changed")
    with vllm_checkout() as checkout:
        (folder / "checkout").symlink_to(checkout)
        assert call([*RUN, *BOTH], folder, variables(folder))[0] == 0
        assert call([*CGCHECK, "baseline"], folder)[0] == 0
        yield folder


def variables(home):
    return environment(PYTHONPATH=f"{SOURCE}:{home}/checkout", XDG_CACHE_HOME=str(home / "cache"))


@pytest.fixture
def change(home):
    def append(name):
        (home / "checkout" / name).parent.mkdir(exist_ok=True)
        with (home / "checkout" / name).open("a") as file:
            file.write("# A change.\n")

    git(home / "checkout", "checkout", "-B", "mine", "main")
    yield append
    git(home / "checkout", "reset", "--hard", "main")
    git(home / "checkout", "clean", "-fd")


def test_a_backend_s_file_selects_its_engines_and_the_report_takes_that_part(home, change):
    change("vllm/v1/attention/backends/short_conv_attn.py")
    git(home / "checkout", "commit", "-am", "Mine")
    status, output = call([*RUN, *BOTH, "--changed"], home, variables(home))
    assert status == 0 and "each loads vllm/v1/attention/backends/short_conv_attn.py" in output
    run = read_run(home / "results/latest")
    assert {case.backend for case in run.cases} == {"SHORT_CONV"}
    assert run.environment.vllm_commit == git(home / "checkout", "rev-parse", "HEAD")
    status, output = call([*CGCHECK, "report"], home)
    assert status == 0 and "Only a part of the baseline is compared" in output
    assert call([*CGCHECK, "baseline"], home)[0] == 2


@pytest.mark.parametrize("file", ["worker/gpu/model_runner", "attention/backends/triton_attn"])
def test_the_runner_selects_all_and_so_does_a_backend_that_both_use(home, change, file):
    change(f"vllm/v1/{file}.py")
    status, output = call([*RUN, *BOTH, "--changed", "main", "--co"], home, variables(home))
    assert status == 0 and "2 engines of SHORT_CONV, TRITON_ATTN: each loads" in output


def test_what_no_engine_loads_runs_nothing_and_passes(home, change):
    change("docs/new.md")
    change("vllm/entrypoints/new.py")
    status, output = call([*RUN, *BOTH, "--changed"], home, variables(home))
    assert status == 0 and "2 engines left out" in output
    status, output = call([*CGCHECK, "report"], home)
    assert status == 0 and "The changes affect no engine" in output
