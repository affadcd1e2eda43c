"""Whole emulated runs, from the command line to the report."""

import json
import shlex
import socket
import sys
from xml.etree import ElementTree

import pytest

from cgcheck.results.run import read_run
from cgcheck.results.stale import why_stale
from tests.processes import CGCHECK, CHECKOUT, PYTEST, call, environment, finish, start
from tests.samples import case, run, saved

SCENARIOS = """[[scenario]]
name = "<mine> & $(theirs)"
steps = ["q1s5_q1s19_q1s2"]
"""
TWO_ENGINES = ["--backend", "triton_attn", "--engine", "NONE", "--engine", "FULL"]


def verdicts(folder):
    return {case.id: case.verdict for case in read_run(folder).cases}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "mine.toml").write_text(SCENARIOS)
    (folder / "conftest.py").write_text("raise SystemExit('not meant for cgcheck')")
    return folder


@pytest.fixture(scope="module")
def faulty(home):
    """From the checkout, with every path outside it."""
    options = [f"--scenarios={home}/mine.toml", f"--results={home}/faulty", f"--junitxml={home}/j"]
    command = [*PYTEST, "-n", "2", *TWO_ENGINES, *options]
    return call(command, CHECKOUT, environment("cloned-seq-lens"))


def test_a_fault_fails_the_run_and_is_told_cause_first(home, faulty):
    status, output = faulty
    assert status == 1
    assert output.index("moved-pointer: seq_lens of") < output.index("output-mismatch:")
    assert verdicts(home / "faulty") == {
        "TRITON_ATTN/llama/FULL/mine-theirs": "fail",
        "TRITON_ATTN/llama/NONE/mine-theirs": "pass",
    }
    suite = ElementTree.parse(home / "j").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")


def test_the_run_says_that_it_is_emulated_and_what_it_left_out(home, faulty):
    run = read_run(home / "faulty")
    assert run.environment.device == "emulated" and "FLASH_ATTN" in run.backends_not_run
    for words in ("emulated", "Gate a merge on a GPU", "/llama/FULL] starting"):
        assert words in faulty[1]


def test_every_address_is_logged_stable_or_not(home, faulty):
    lines = map(json.loads, (home / "faulty/pointers.jsonl").read_text().splitlines())
    stayed = {
        line["field"]: line["captured"] == line["replayed"]
        for line in lines
        if line["captured"] and line["layer"] != "the runner"
    }
    assert stayed["block_table"] and not stayed["seq_lens"]
    assert len(list((home / "faulty/engine-logs").iterdir())) == 2


def test_the_printed_command_repeats_the_failure_and_a_known_entry_excuses_it(home, faulty):
    line = next(line for line in faulty[1].splitlines() if line.startswith("Repeat: cgcheck"))
    entry = """[[known]]
        backend = "TRITON_ATTN"
        finding = ["moved-pointer", "output-mismatch", "reference-mismatch"]
        reason = "Planted."
        link = "https://example.org/1"
        vllm = "{}"
    """
    (home / "known.toml").write_text(entry.format(">=0.1") + entry.format("<0.1"))
    command = [*CGCHECK, *shlex.split(line)[2:], "--known-failures", "known.toml"]
    status, output = call(command, home, environment("cloned-seq-lens"))
    (again,) = read_run(home / "results/latest").cases
    assert (status, again.verdict) == (0, "known") and "Unused known failure: entry 2" in output
    assert again.error == read_run(home / "faulty").cases[0].error


def test_a_long_form_scenario_runs_on_its_own_engine_and_is_repeated_from_its_file(home):
    (home / "own.toml").write_text("""[[scenario]]
        name = "Two drafts"
        requests.all = [5, 2]
        steps = [{ all = "draft 2 accept 1" }]
        engine = { setup = "llama", drafts = 2, max_num_seqs = 3, capture_sizes = [9] }""")
    options = ["--scenarios", "own.toml", "--engine", "FULL_AND_PIECEWISE", "--results", "own"]
    status, output = call([*CGCHECK, "run", *options], home, environment("cloned-seq-lens"))
    (case,) = read_run(home / "own").cases
    assert (status, case.batch, case.padded) == (1, "speculative", True), output
    assert "padded to 3 requests and 9 tokens" in output
    command = [*CGCHECK, "run", *case.repeat, "--collect-only"]
    assert f"[{case.id}]" in call(command, home)[1]


def test_two_merged_shards_give_the_verdicts_of_one_run(home, faulty, cgcheck):
    options = [*TWO_ENGINES, "--scenarios", "mine.toml", "--num-shards", "2"]
    shards = [
        start(
            [*CGCHECK, "run", *options, "--shard-id", number, "--results", f"shard{number}"],
            home,
            environment("cloned-seq-lens"),
        )
        for number in range(2)
    ]
    assert sorted(finish(shard)[0] for shard in shards) == [0, 1]
    assert cgcheck("merge", "-o", home / "merged", home / "shard0", home / "shard1")[0] == 0
    assert verdicts(home / "merged") == verdicts(home / "faulty")
    assert cgcheck("report", home / "faulty", home / "merged")[1].startswith("cgcheck: No change")


def test_a_worker_behind_a_gateway_needs_none_of_the_controller_s_files(home, faulty, cgcheck):
    far = home / "far"
    far.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    server = start([sys.executable, "-u", "-m", "execnet.script.socketserver", address], far)
    try:
        server.stdout.readline()
        options = ["--tx", f"socket={address}//chdir={far}", "--scenarios", "mine.toml"]
        status, output = call([*CGCHECK, "run", *options, *TWO_ENGINES, "--results", "near"], home)
    finally:
        server.kill()
        server.communicate()
    assert status == 0, output
    assert not list(far.rglob("results.json")) and (home / "near/pointers.jsonl").stat().st_size
    status, report = cgcheck("report", home / "near", home / "faulty")
    assert status == 1 and report.startswith("cgcheck: 1 regression")


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--mode", "ful"], 4, "Did you mean full? Choices: eager, piecewise, full"),
        (["--profile", "night"], 4, "Choices: gate, nightly"),
        (["--batch", "3q"], 4, "malformed batch '3q'"),
        (["--batch", "q1s9k"], 4, "max_model_len is 8192"),
        (["--scenarios", "absent.toml"], 4, "absent.toml: cannot be read"),
        (["--only", "decode 33"], 4, "unknown scenario"),
        (["--shard-id", "2", "--num-shards", "2"], 4, "--shard-id is 2"),
        (["--results", "results/latest/results.json"], 4, "not a folder"),
        (["--require-gpu"], 3, "no NVIDIA GPU"),
        (["--model", "a", "--model", "b"], 4, "--model names a and b"),
        (["--backend", "TRITON_ATN"], 4, "Did you mean TRITON_ATTN?"),
    ],
)
def test_a_refused_run_names_its_cause_and_keeps_the_last_results(tmp_path, options, status, cause):
    last = saved(tmp_path / "results/latest", run(case())) / "results.json"
    before = last.read_text()
    outcome = call([*CGCHECK, "run", *options], tmp_path)
    assert outcome[0] == status and cause in outcome[1] and "Traceback" not in outcome[1]
    assert last.read_text() == before
    assert "--results" in options or cause in why_stale(last.parent)
