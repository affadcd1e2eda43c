"""`cgcheck explore` on emulated engines, healthy and with planted faults."""

import json
import re
import shlex
import signal
from importlib import metadata
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.evidence import Evidence
from cgcheck.core.finding import Finding
from cgcheck.core.spec import EngineSpec
from cgcheck.core.survey import Environment
from cgcheck.explore.config_check import refused_features
from cgcheck.explore.issue_text import issue_text
from cgcheck.explore.pairs import base_of, offered
from cgcheck.explore.trials import Trial
from cgcheck.explore.variant import Variant
from cgcheck.scenarios.file import read_scenarios
from cgcheck.scenarios.scenario import short_form
from tests.engines import MATRIX, SETUPS, kinds
from tests.faults.planted_faults.catalogue import RARE
from tests.processes import CGCHECK, call, environment, finish, marked
from tests.processes import start as start_process
from tests.samples import case, engine

EXPLORE = [*CGCHECK, "explore", "--backend", "triton_attn"]
MINE = """
[[scenario]]
name = "passes"
steps = ["q2"]
engine = { setup = "llama", max_num_seqs = 3, max_num_batched_tokens = 32, max_model_len = 32 }

[[scenario]]
name = "dies"
steps = ["q1s12_q3", "idle", "q1s13_q1s4", "q2"]
engine = { setup = "llama", max_num_seqs = 3, max_num_batched_tokens = 32, max_model_len = 32 }
"""


def blocks(markdown):
    tokens = MarkdownIt().parse(markdown)
    return {token.info: token.content for token in tokens if token.type == "fence"}


def test_healthy_vllm_gives_no_finding_and_a_seed_repeats_the_search(tmp_path):
    def summary():
        status, output = call([*EXPLORE, "--mode=eager", "--rounds=1", "--seed=5"], tmp_path)
        assert status == 0, output
        return re.sub(r"^\[.*\n", "", output, flags=re.MULTILINE)

    first = summary()
    assert re.search(r"1 round, \d+ scenarios, 3\d steps, 0 findings \(emulated", first)
    assert first == summary() and not list(tmp_path.iterdir())


def test_a_user_s_crash_is_shrunk_and_its_report_repeats_it_in_another_folder(tmp_path):
    env, found = environment("segfault-on-one-batch"), tmp_path / "results/explore"
    (tmp_path / "mine.toml").write_text(MINE)
    found.mkdir(parents=True)
    (found / "triton_attn-crash.toml").write_text("an earlier finding")
    status, output = call([*EXPLORE, "--mode=eager", "--from", "mine.toml"], tmp_path, env)
    assert status == 1 and "shrunk: crash" in output, output
    lines = re.findall(r"\] .* steps?, (1 finding.*)", output)
    assert (lines[0], lines[-1]) == ("1 finding; 1 to confirm and shrink", "1 finding")
    (shrunk,) = read_scenarios(found / "triton_attn-crash-2.toml")
    assert (shrunk.text, shrunk.engine) == ("q1s13", EngineChanges(setup="llama"))
    assert (found / "triton_attn-crash.toml").read_text() == "an earlier finding"
    assert (tmp_path / "mine.toml").read_text() == MINE

    report = (found / "triton_attn-crash-2.md").read_text()
    assert "emulated on the CPU" in report and "SIGSEGV" in blocks(report)["text"]
    (tmp_path / "triton_attn-crash-2.toml").write_text(blocks(report)["toml"])
    status, output = call([*CGCHECK, *shlex.split(blocks(report)["sh"])[1:]], tmp_path, env)
    assert status == 1 and "1 case: 1 fail" in output and "SIGSEGV" in output


def test_a_search_that_is_stopped_keeps_its_finding_and_leaves_no_process(tmp_path):
    env = environment("scale-off-by-a-tenth", cold=True)
    process = start_process([*EXPLORE, "--mode=eager", "--seed=5", "-n1"], tmp_path, env)
    assert any("seen: reference-mismatch" in line for line in process.stdout)
    process.send_signal(signal.SIGTERM)
    status, output = finish(process)
    assert status == 1 and "Repeat: cgcheck run" in output and not marked(env)
    assert read_scenarios(tmp_path / "results/explore/triton_attn-reference-mismatch.toml")


def test_a_combined_round_drops_what_vllm_turns_down_and_the_next_seed_knows(tmp_path):
    env = environment(CGCHECK_CACHE=str(tmp_path))
    record = tmp_path / f"cgcheck/pairs/emulated-{metadata.version('vllm')}.json"
    engine = EngineSpec("SHORT_CONV", SETUPS["lfm"], "NONE")
    base = base_of(engine, ["FULL_AND_PIECEWISE"], MATRIX.explore.features)
    # Only the loaded model says that it lacks EAGLE-3.
    left = {("block32", "eagle3")}
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps([{"seed": 0, "ran": sorted(set(offered([base], {})) - left)}]))
    search = "--backend=SHORT_CONV", "--profile=nightly", "--engine=lfm/FULL_AND_PIECEWISE"
    one_round = "--combine=all", "--rounds=1", "--seed=1", "--engine-arg=max_num_seqs=1"
    status, output = call([*CGCHECK, "explore", *search, *one_round], tmp_path, env)
    assert status == 0 and re.search(r"Turned down: SHORT_CONV/lfm\S* \+ eagle3: ", output), output
    assert re.search(r"1 round, \d+ scenarios", output) and "have run (100%)" in output
    # The probe with the larger blocks alone has ended before it could run a scenario.
    assert re.search(r"SHORT_CONV +1 ", output)
    learnt = json.loads(record.read_text())[1]
    assert ["eagle3"] in [each["added"] for each in learnt["refusals"]]
    assert [name.partition("+")[0] for name in learnt["asked_about"]] == [base.id]


def test_what_vllm_s_config_turns_down_is_known_before_any_round(launcher):
    plan = SimpleNamespace(workers=1, host=SimpleNamespace(launcher=launcher[0], gpus=()))
    launcher[1].write_text("")
    engines = (EngineSpec(b, SETUPS["llama"], "NONE") for b in ("TRITON_ATTN", "FLEX_ATTENTION"))
    bases = [base_of(engine, ["FULL"], ["int8", "block32"]) for engine in engines]
    refusals = [(each.base, each.added) for each in refused_features(plan, bases)]
    assert refusals == [("FLEX_ATTENTION/llama", ("int8",))]


def test_a_search_in_which_no_step_ran_does_not_pass(tmp_path):
    status, output = call([*EXPLORE, "--minutes=0.001"], tmp_path)
    assert status == 3 and "no step ran" in output


@pytest.mark.parametrize(
    ("fault", "lesson"),
    [
        ("offsets-kept-for-equal-totals", "the same totals split another way"),
        ("steady-decode-judged-by-lengths", "a stranger takes a decode's place"),
        ("slots-kept-after-a-preemption", "idle after a preemption"),
        ("freed-twice-by-a-second-preemption", "preempted twice"),
        ("last-partial-block-has-no-column", "the model ends inside a block"),
    ],
)
def test_a_rare_fault_spares_a_plain_scenario_and_fails_its_lesson(start, fault, lesson):
    run = start(fault, "FULL", sizes=(16,), length=70 if "inside" in lesson else 256)
    assert run("q1s3_q2,q1s4_q1s3").verdict == "pass"
    assert RARE[fault] in kinds(run(lesson))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--minutes", "0"], "--minutes must be above 0"),
        (["--minutes", "nan"], "--minutes must be above 0"),
        (["--rounds", "-1"], "--rounds must be above 0"),
        (["-n", "0"], "--workers must be from 1"),
        (["--from", "absent.toml"], "absent.toml: cannot be read"),
        (["--from", "absent.toml", "--seed", "1"], "takes no --seed"),
        (["--only", "one decode"], "--from"),
        (["--mode", "fast"], "unknown mode"),
        (["--results", "/dev/null/found"], "not a folder"),
    ],
)
def test_bad_options_are_refused_before_vllm_is_imported(cgcheck, options, cause):
    status, output = cgcheck("explore", *options)
    assert status == 2 and cause in output and "importing" not in output


def test_a_backend_s_name_and_an_exception_s_text_stay_text_in_the_bug_report():
    nasty = "<img src=x> ```\n# [a](b) @someone"
    failed = case(verdict="fail", findings=(Finding("crash", nasty, log=nasty),))
    target = Variant(engine(backend=nasty), "ALWAYS", EngineChanges())
    trial = Trial(target, (short_form(None, ["q1"]),), Evidence(), failed, (), False)
    repeat = ("a.toml", nasty, "cgcheck run")
    report = issue_text(trial, "crash", Environment(nasty), "", repeat)
    html = MarkdownIt("commonmark").enable("table").render(report)
    assert "<img" not in html and "<a " not in html and html.count("<h1>") == 1
    assert blocks(report)["toml"] == nasty + "\n"
