"""No command loses a file in its results folder."""

import pytest
from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.planning.selection import Selection, Shard
from cgcheck.results.folder import OF_A_WATCH, claimed
from cgcheck.results.ownership import FAILING, STEPS, stamped
from cgcheck.results.pointers import pointer_lines
from cgcheck.scenarios.file import scenario_file
from cgcheck.scenarios.scenario import short_form
from tests.processes import CGCHECK, call
from tests.samples import case, evidence, run, saved

SCENARIO = short_form("a", ["2q1s20"])
LOG = "engine-logs/TRITON_ATTN.llama.FULL.log"
COMMANDS = {
    "run": ["run", "-n0", "--results", "out"],
    "diagnose": ["diagnose", "--results", "out", "--", "vllm", "serve", "m"],
    "watch": ["watch", "--results", "out", "--", "true"],
    "merge": ["merge", "-o", "out", "shard"],
}


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [
        *((command, "results.json", '{"accuracy": 0.91}') for command in COMMANDS),
        *(("merge", "pointers.jsonl", text) for text in ("", '{"case": 1}\n')),
        *(("merge", name, "mine") for name in ("stale.txt", "stale-results.json", "engine-logs")),
        ("merge", LOG, "mine"),
        *(("watch", name, "") for name in ("steps.toml", "steps-rank1.toml", "workers")),
    ],
)
def test_a_folder_is_refused_if_another_s_file_would_be_replaced(tmp_path, command, name, text):
    make(tmp_path / "out", {name: text})
    saved(tmp_path / "shard", run(case(), selection=Selection(shard=Shard(0, 1))))
    status, output = call([*CGCHECK, *COMMANDS[command]], tmp_path)
    assert status == (4 if command in ("run", "diagnose") else 2) and f"out/{name} " in output
    assert contents(tmp_path / "out") == {name: text}


def test_other_files_stay_beside_the_results_while_the_last_run_s_go(tmp_path):
    others = {".lock": "77", "engine-logs/server.log": "up", "failing.toml": "", "notes": ""}
    make(tmp_path, others)
    for engine in ("TRITON_ATTN/llama/FULL", "FLASH_ATTN/llama+0a1b2c/NONE"):
        with claimed(tmp_path) as folder:
            folder.remove(FAILING)
            folder.replace_run(run(case()))
            folder.add_log(engine, "text")
            folder.add_pointers(pointer_lines("a case", evidence()))
    found = contents(tmp_path)
    assert others.items() <= found.items() and LOG not in found
    assert found["pointers.jsonl"].count("\n") == 1


def test_watch_leaves_a_project_s_own_files_as_they_are(tmp_path):
    files = {"workers/main.py": "", "workers/a/results.json": "{}", "steps-ranking.toml": ""}
    make(tmp_path, files)
    assert call([*CGCHECK, "watch", "--results", ".", "--", "true"], tmp_path)[0] == 3
    assert contents(tmp_path) == files


def test_a_baseline_replaces_no_other_program_s_results(tmp_path, cgcheck):
    make(tmp_path, {"kept/nvidia-h100/results.json": "[]"})
    latest = saved(tmp_path / "latest", run(case()))
    status, output = cgcheck("baseline", latest, "--baselines", tmp_path / "kept")
    assert status == 2 and "would be replaced" in output


@pytest.mark.parametrize("how", ["untouched", "an input", "edited", "copied"])
def test_failing_scenarios_are_replaced_only_while_nobody_has_a_use_for_them(tmp_path, how):
    text = stamped("other.toml" if how == "copied" else "failing.toml", [SCENARIO]).decode()
    make(tmp_path, {"failing.toml": text.replace("2q", "3q") if how == "edited" else text})
    (tmp_path / "link.toml").symlink_to("failing.toml")
    with claimed(tmp_path, inputs=[tmp_path / "link.toml"] if how == "an input" else []) as folder:
        name = folder.name_for(FAILING, "failing").name
        folder.remove(FAILING)
    kept = (tmp_path / "failing.toml").exists()
    assert (name, kept) == (
        ("failing.toml", False) if how == "untouched" else ("failing-2.toml", True)
    )


def test_watch_refuses_to_replace_steps_that_its_command_reads(tmp_path):
    (file := tmp_path / "steps.toml").write_bytes(stamped(file.name, [SCENARIO]))
    with pytest.raises(BadInput, match="is an input"), claimed(tmp_path, OF_A_WATCH, [file]):
        pass


@pytest.mark.parametrize(
    ("kind", "command", "name", "scenario"),
    [(FAILING, "diagnose", "failing.toml", "a"), (STEPS, "watch", "steps.toml", "the last steps")],
)
def test_a_folder_of_an_earlier_release_is_still_ours(tmp_path, kind, command, name, scenario):
    saved(tmp_path, run(case("a", "fail"), selection=Selection(command=command)))
    text = scenario_file([replace(SCENARIO, name=scenario)])
    make(tmp_path, {name: text, ".lock": "", "stale.txt": "why", "pointers.jsonl": "", LOG: ""})
    with claimed(tmp_path) as folder:
        folder.remove(kind)
        folder.replace_run(run(case()))
    assert not {name, "stale.txt", LOG} & set(contents(tmp_path))
