"""`cgcheck repro`, emulated."""

import ast
import os
import re
import sys
from unittest import mock

import pytest
from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.core.finding import Finding
from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec
from cgcheck.core.survey import Environment
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.group import ask
from cgcheck.repro.attempt import Attempt, attempt
from cgcheck.repro.command import _shown
from cgcheck.repro.issue import issue_text
from cgcheck.repro.script import Script, engines_to_try, require_scriptable, scripts
from cgcheck.results.run import write_run
from cgcheck.scenarios.file import scenario_of
from tests.engines import SETUPS
from tests.processes import CGCHECK, call, environment
from tests.samples import case, run

SMALL = ["--engine-arg=capture_sizes=[4]", "--engine-arg=max_num_seqs=4"]


def run_script(script, fault=""):
    with mock.patch.dict(os.environ, environment(fault), clear=True):
        return attempt(script, None)


def imported(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_a_fault_gets_a_script_with_the_public_llm_which_passes_once_it_is_gone(tmp_path):
    env, engine = environment("cloned-seq-lens"), "--engine=TRITON_ATTN/llama/FULL_AND_PIECEWISE"
    assert call([*CGCHECK, "run", engine, *SMALL, "--batch=3q1s9"], tmp_path, env)[0] == 1
    status, output = call([*CGCHECK, "repro", "results/latest", "-o", "out"], tmp_path, env)
    assert status == 0 and "shows it under emulation" in output and "public `LLM`" in output
    script, issue = tmp_path / "out/repro.py", (tmp_path / "out/issue.md").read_text()
    assert imported(script) == {"torch", "vllm"} and "cgcheck" not in script.read_text()
    assert script.read_text().strip() in issue and "moved-pointer" in issue and "emulated" in issue
    assert str(tmp_path) not in issue
    assert run_script(script).status == 0


def test_a_real_bug_that_only_forced_batches_show_is_said_to_be_one(tmp_path):
    only = "--backend=SHORT_CONV", "--profile=nightly", "--only=drafts end beside a short prompt"
    assert call([*CGCHECK, "run", *only, *SMALL], tmp_path)[0] == 0
    status, output = call(
        [*CGCHECK, "repro", "results/latest", "short-prompt", "-o", "."], tmp_path
    )
    assert status == 0 and "Only forced batches have shown it" in output, output
    assert imported(tmp_path / "repro.py") == {"torch", "vllm"}


def test_a_bug_that_needs_a_used_block_shows_with_the_public_llm(tmp_path):
    only = "--profile=nightly", "--engine=LINEAR/linear/NONE", "--batch=q1s2"
    assert call([*CGCHECK, "run", *only], tmp_path)[0] == 0
    status, output = call([*CGCHECK, "repro", "results/latest", "-o", "."], tmp_path)
    assert status == 0 and "public `LLM`" in output, output


@pytest.mark.parametrize(
    ("fault", "engine", "batch", "reach"),
    [
        ("second-rank-clones-seq-lens", "tp2/FULL_AND_PIECEWISE", "3q1s9", "public `LLM`"),
        ("", "mm-prefix/FULL", "q8", "was not tried"),
    ],
)
def test_ranks_and_images_get_scripts(tmp_path, fault, engine, batch, reach):
    options = "--profile=nightly", f"--engine=TRITON_ATTN/{engine}", f"--batch={batch}"
    small = "--engine-arg=capture_sizes=[4,8]", "--engine-arg=max_num_seqs=4"
    call([*CGCHECK, "run", *options, *small], tmp_path, environment(fault))
    command = [*CGCHECK, "repro", "results/latest", "-o", "."]
    status, output = call(command, tmp_path, environment(fault))
    assert status == 0 and reach in output, output
    assert imported(tmp_path / "repro.py") == {"torch", "vllm"}
    if fault:
        assert run_script(tmp_path / "repro.py").status == 0


def test_a_leak_of_unwritten_memory_gets_a_script_that_leaves_nan_there(launcher, tmp_path):
    folder, choice = launcher
    choice.write_text("")
    setup = replace(SETUPS["llama"], limits=Limits(4, 64, 64, 256, (4,)))
    spec = EngineSpec("TRITON_ATTN", setup, "FULL_DECODE_ONLY")
    planned = PlannedCase(spec, scenario_of(["3q1s5"], None), None)
    leak = Finding("padding-leak", "it leaks", field="unwritten memory")
    failed = replace(case("a", "fail"), findings=(leak,))
    _, forced = scripts(planned, failed, ask(folder, spec, None), Environment(""), 0)
    # On a GPU, the model's weights depend on this.
    on_a_device = "with torch.device('meta'):\n    assert torch.empty(1).is_meta\nerrors = "
    (script := tmp_path / "repro.py").write_text(forced.text.replace("errors = ", on_a_device))
    tried = run_script(script)
    assert "holding_nan" in forced.text and tried.status == 0, tried.log


def test_a_script_gives_an_fp8_cache_scales(launcher, tmp_path):
    folder, choice = launcher
    choice.write_text("")
    spec = EngineSpec(
        "TRITON_ATTN", replace(SETUPS["llama"], limits=Limits(1, 8, 8, 64, (1,))), "NONE"
    )
    engine = ask(folder, spec, None)
    engine = replace(engine, arguments=engine.arguments | {"kv_cache_dtype": "fp8"})
    planned = PlannedCase(spec, scenario_of(["q1s3"], None), None)
    _, forced = scripts(
        planned, replace(case("a", "fail"), findings=()), engine, Environment(""), 0
    )
    # Emulation has no fp8, so an unquantized cache takes the scales, and ignores them.
    text = re.sub("[\"']fp8[\"']", "'auto'", forced.text)
    shown = "print([m._k_scale_float for m in model.modules() if hasattr(m, 'impl')]); return model"
    (script := tmp_path / "repro.py").write_text(text.replace("return model\n", f"{shown}\n"))
    tried = run_script(script)
    assert tried.status == 0 and "[0.21, 0.21]" in tried.output, tried.log


@pytest.mark.parametrize("name", ["drafts", "dp2-eagle"])
def test_forced_batches_of_every_kind_are_right_on_healthy_vllm(launcher, tmp_path, name):
    folder, choice = launcher
    choice.write_text("")
    steps = [
        {"a": "draft 2 accept 1", "b": "prompt 3"},
        "idle",
        {"a": "preempt", "b": "prompt 2"},
        {"a": "prompt 7", "b": "draft 2 accept 0"},
        {"a": "draft 2", "b": "decode"},
    ]
    setup = replace(SETUPS[name], drafts=2, limits=Limits(4, 64, 64, 256, (3, 6)))
    spec = EngineSpec("TRITON_ATTN", setup, "FULL_DECODE_ONLY")
    planned = PlannedCase(spec, scenario_of(steps, {"a": 4, "b": 0}), None)
    failed = replace(case("a", "fail"), findings=())
    _, forced = scripts(planned, failed, ask(folder, spec, None), Environment(""), 0)
    (script := tmp_path / "repro.py").write_text(forced.text)
    tried = run_script(script)
    counts = re.findall(r"^0 of (\d+) rows", tried.output, re.MULTILINE)
    assert (tried.status, sum(map(int, counts))) == (0, 25), tried.log


def test_a_crash_that_needs_a_drafter_and_an_idle_rank_shows_with_the_public_llm(
    launcher, tmp_path
):
    folder, choice = launcher
    choice.write_text("")
    setup = replace(SETUPS["dp2-eagle"], limits=Limits(4, 64, 64, 256, (4, 8)))
    spec = EngineSpec("TRITON_ATTN", setup, "PIECEWISE")
    requests = {"both": {"context": [1, 1], "rank": 0}}
    planned = PlannedCase(spec, scenario_of([{"both": "draft 3"}], requests), None)
    crashed = stopped_by("AssertionError: reusing a DP sync. It came")
    with_ngrams, with_eagle = (ask(folder, each, None) for each in engines_to_try(spec))
    assert with_ngrams.drafter is None
    public, _ = scripts(planned, crashed, with_eagle, Environment(""), 0)
    (script := tmp_path / "repro.py").write_text(public.text)
    assert "reusing a DP sync" in _shown(crashed, run_script(script, "idle-rank-s-drafter-asserts"))
    # Wrong rows would be those of another bug.
    assert "ALLOWED" not in public.text and imported(script) == {"torch", "vllm"}


def stopped_by(cause):
    return replace(case("a", "fail"), findings=(Finding("crash", cause),))


@pytest.mark.parametrize(
    ("cause", "raised", "shows"),
    [
        ("ValueError: 3 rows. It came from a.py", "[rank1]: ValueError: 128 rows.", True),
        ("ValueError: 3 rows. It came from a.py", "ValueError: no such model", False),
        ("AssertionError. It came from a.py", "AssertionError", True),
        (
            "Unsupported: too many; then KeyError: 1",
            "torch._dynamo.exc.Unsupported: too many",
            True,
        ),
        (
            "AcceleratorError: CUDA error: an illegal memory access was encountered",
            "RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered",
            True,
        ),
    ],
)
def test_only_the_case_s_own_exception_shows_its_crash(cause, raised, shows):
    log = f'INFO: fine\n  File "a.py", line 1\n    f()\n{raised}\nKeyError: at the shutdown\n'
    shown = _shown(stopped_by(cause), Attempt(1, "", log))
    assert shown.endswith(raised.removeprefix("[rank1]: ")) if shows else not shown


def test_a_script_for_a_hang_ends_itself_and_shows_only_a_hang(launcher, tmp_path):
    folder, choice = launcher
    choice.write_text("")
    setup = replace(SETUPS["llama"], limits=Limits(4, 64, 64, 256, (4,)))
    spec = EngineSpec("TRITON_ATTN", setup, "NONE")
    planned = PlannedCase(spec, scenario_of(["q2"], None), None)
    hung = replace(case("a", "fail"), findings=(Finding("hang", "no progress"),))
    public, _ = scripts(planned, hung, ask(folder, spec, None), Environment(""), 0)
    text = public.text.replace("later(60,", "later(1,")
    script = tmp_path / "repro.py"
    script.write_text(text.replace("engine.step()", "__import__('signal').pause()"))
    tried = run_script(script)
    assert (tried.status, tried.output) == (1, "Timeout (0:00:01)!")
    assert _shown(hung, tried) and not _shown(replace(hung, findings=()), tried)


@pytest.mark.parametrize(
    "file", ["vllm/v1/core.py", "transformers/utils/generic.py", "vllm/models/transformers/base.py"]
)
def test_an_issue_s_stacks_lack_the_folders_of_its_author(file):
    stack = f'no progress\n  File "/home/me/vllm/{file}", line 3 in step'
    hung = replace(case("a", "fail"), findings=(Finding("hang", stack),))
    text = issue_text("title", hung, Environment("GPU"), Script("pass", "", ""), stack)
    assert text.count(f'File "{file}"') == 2 and "/home" not in text


def test_what_no_script_can_have_is_refused_by_name():
    spec = EngineSpec("TRITON_ATTN", SETUPS["lora"], "NONE")
    with pytest.raises(BadInput, match="adapters"):
        require_scriptable(PlannedCase(spec, scenario_of(["q1"], None), None), case("a", "fail"))


@pytest.mark.parametrize(
    ("repeat", "given", "cause"),
    [
        (("--batch", "q1"), ["absent"], "names 0 failing cases"),
        (("--batch", "q1"), [], "repro.py exists"),
        (("--model=x", "--trust-remote-code"), [], "code of its own"),
        ((), [], "without a `repeat`"),
    ],
)
def test_bad_input_is_refused_before_vllm_starts(cgcheck, tmp_path, repeat, given, cause):
    write_run(tmp_path, run(replace(case("a", "fail"), repeat=repeat)))
    (tmp_path / "repro.py").write_text("mine")
    status, output = cgcheck("repro", tmp_path, *given, "-o", tmp_path)
    assert status == 2 and cause in output and (tmp_path / "repro.py").read_text() == "mine"
