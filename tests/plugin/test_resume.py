"""`--resume`, on whole emulated runs."""

import json
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from cgcheck.core.known import BugMet
from cgcheck.results.run import read_run
from tests.processes import CGCHECK, CHECKOUT, call, environment
from tests.samples import saved

TWO_ENGINES = ["--backend=TRITON_ATTN", "--engine=llama/NONE", "--engine=llama/FULL"]
RUN = [*CGCHECK, "run", *TWO_ENGINES, "--only=decode-3"]
EAGER, FULL = "TRITON_ATTN/llama/NONE", "TRITON_ATTN/llama/FULL"


@pytest.fixture(scope="module", autouse=True)
def outside_git(tmp_path_factory):
    """The faults are a plugin in this checkout, which may have edits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIT_DIR", str(tmp_path_factory.mktemp("no-repository")))
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """In `first`, a fault has failed the engine with graphs. `second` resumes without the fault."""
    folder = tmp_path_factory.mktemp("home")
    status, output = call([*RUN, "--results=first"], folder, environment("cloned-seq-lens"))
    assert status == 1, output
    status, output = call([*RUN, "--resume", "first", "--results=second", "-n2"], folder)
    assert status == 0, output
    (folder / "output").write_text(output)
    return folder


def test_only_the_engine_that_failed_runs_again_and_the_results_are_whole(home):
    first, second = read_run(home / "first"), read_run(home / "second")
    output = (home / "output").read_text()
    assert f"{FULL}] starting" in output and f"{EAGER}] starting" not in output
    assert "--resume: an earlier run checked 1 engine." in output
    assert second.resumed == (EAGER,) and not second.incomplete
    assert second.selection == first.selection
    assert [(case.id, "pass") for case in first.cases] == [(c.id, c.verdict) for c in second.cases]
    assert [engine.id for engine in second.engines] == [FULL, EAGER]


def test_the_addresses_and_logs_are_those_of_the_kept_verdicts(home):
    lines = list(map(json.loads, (home / "second/pointers.jsonl").read_text().splitlines()))
    assert {line["case"].rpartition("/")[0] for line in lines} == {EAGER, FULL}
    lengths = [line for line in lines if line["field"] == "seq_lens" and line["captured"]]
    assert lengths and all(line["captured"] == line["replayed"] for line in lengths)
    assert len(list((home / "second/engine-logs").iterdir())) == 2


def test_a_finished_run_starts_no_engine(home):
    status, output = call([*RUN, "--resume=first", "--resume=second", "--results=third"], home)
    assert status == 0 and "starting" not in output, output
    assert read_run(home / "third").cases == read_run(home / "second").cases


def test_the_last_run_that_has_an_engine_decides(home):
    output = call([*RUN, "--resume=second", "--resume=first", "--collect-only", "-q"], home)[1]
    assert f"[{FULL}/" in output and f"[{EAGER}/" not in output


def test_an_engine_runs_again_if_it_lacks_a_case_or_a_user_s_entry_has_excused_one(home, tmp_path):
    second = read_run(home / "second")
    (full,) = (case for case in second.cases if case.engine == FULL)
    excused = replace(
        full, verdict="known", bugs=(BugMet("entry 1 of known.toml", "signature", "Planted."),)
    )
    saved(tmp_path / "earlier", replace(second, cases=[excused]))
    (tmp_path / "known.toml").write_text("""[[known]]
        backend = "TRITON_ATTN"
        finding = ["crash"]
        reason = "Another bug."
        link = "https://example.org/1"
        vllm = ">=0.1"
    """)
    options = ["--resume=earlier", "--known-failures=known.toml", "--collect-only", "-q"]
    status, output = call([*RUN, *options], tmp_path)
    assert status == 0 and f"[{EAGER}/" in output and f"[{FULL}/" in output


def test_other_versions_and_options_are_refused(home, tmp_path):
    second = read_run(home / "second")
    saved(tmp_path / "old", replace(second, environment=replace(second.environment, vllm="0.1")))
    saved(tmp_path / "strict", replace(second, strict=True))
    for folder, cause in (("old", "vllm: 0.1 -> "), ("strict", "it differs in --strict")):
        status, output = call([*RUN, f"--resume={folder}"], tmp_path)
        assert status == 4 and cause in output


def test_a_plugin_with_edits_is_refused(home, tmp_path):
    plugin = shutil.copytree(CHECKOUT / "tests/faults", tmp_path / "plugin")
    env = environment()
    del env["GIT_DIR"]
    env["PYTHONPATH"] = f"{plugin}:{env['PYTHONPATH']}"
    for words in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m a"):
        subprocess.run(["git", *words.split()], cwd=plugin, env=env, check=True)
    with (plugin / "planted_faults/__init__.py").open("a") as file:
        file.write("# An edit.\n")
    status, output = call([*RUN, f"--resume={home / 'second'}"], tmp_path, env)
    assert status == 4 and "edits that are not committed" in output


def test_the_earlier_results_are_not_replaced(home):
    before = read_run(home / "first")
    status, output = call([*RUN, "--resume=first", "--results=first"], home)
    assert status == 4 and "is an input, and would be replaced" in output
    assert read_run(home / "first") == before
