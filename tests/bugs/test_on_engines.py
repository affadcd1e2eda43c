"""Known bugs of the installed vLLM, and second faults beside them, on emulated engines."""

import os
import shutil
import subprocess

import pytest

from cgcheck.bugs.records import BUGS, PATCH, built_in_bugs
from cgcheck.report.coverage import checked_code
from cgcheck.results.run import read_run
from cgcheck.results.verdict import decide
from cgcheck.scenarios.file import scenario_of
from tests.engines import PACKAGE, VLLM, kinds, with_known_failures
from tests.faults.planted_faults.catalogue import EXPECTED
from tests.processes import CGCHECK, SOURCE, call, environment
from tests.samples import bug, known

PROVED = "recurrent-drafts-beside-a-prompt"
IN_THE_SCHEDULER = "recurrent-placeholder-drafts"
SCENARIOS = "drafts end beside a short prompt", "placeholder drafts on a new prompt"
RUN = [*CGCHECK, "run", "-n0", "--profile=nightly", "--engine=lfm-drafts"]
RUN += [f"--only={name}" for name in SCENARIOS]


def outcomes(case):
    return case.verdict, *((met.name, met.outcome) for met in case.bugs)


@pytest.mark.parametrize(
    "fault",
    [
        "wrong-decode-beside-a-short-prompt",
        "wrong-decode-beside-placeholders",
        "wrong-decode-beside-a-one-token-prompt",
    ],
)
def test_a_second_fault_in_a_case_that_a_known_bug_spoils_fails(start, fault):
    expected = EXPECTED[fault]
    run = start(fault, "NONE", setup=expected.engine.partition("/")[0])
    run(expected.scenarios[0])
    case = with_known_failures(run)
    assert case.verdict == "fail" and expected.bug in case.reason
    assert "still fails with the known one's patch" in case.reason


def test_a_proof_leaves_the_engine_under_test_as_it_was(start):
    run = start("", "NONE", setup="linear", drafts=3)
    assert run("linear attention has drafts rejected").verdict == "fail"
    assert outcomes(with_known_failures(run)) == ("known", ("linear-drafts", "proved"))
    assert run("linear attention has drafts rejected").verdict == "fail"


def test_the_patch_for_linear_attention_s_drafts_keeps_short_prompts_right(start):
    steps = [{"old": "draft 3 accept 2"}, {"old": "decode", "new": "prompt 4"}]
    run = start("", "NONE", setup="linear", drafts=3)
    run(scenario_of(steps, {"old": 2, "new": 0}))
    assert outcomes(with_known_failures(run)) == ("known", ("linear-drafts", "proved"))


def test_a_model_that_raises_as_it_loads_is_an_error_until_a_record_quotes_it(start):
    run = start("model-raises-as-dots3-does", "NONE")
    assert run("q2").verdict == with_known_failures(run).verdict == "error"
    (trigger,) = next(each for each in built_in_bugs() if each.name == "dots3-start").triggers
    quoted = known(bug(*trigger.findings, backend="TRITON_ATTN"))
    case = decide(run.planned, run.evidence, quoted)
    assert (case.verdict, kinds(case)) == ("known", ["crash"])


def test_an_engine_that_starts_only_with_a_patch_is_recorded_as_patched(tmp_path):
    options = ["--only=heads of 96 are rotated", "--profile=nightly"]
    status, output = call([*CGCHECK, "run", "-n0", *options], tmp_path)
    assert status == 3 and "TURBOQUANT was not checked: it never ran a step" in output, output
    run = read_run(tmp_path / "results/latest")
    assert list(map(outcomes, run.cases)) == [("known", ("turboquant-head-size", "proved"))]
    builder = "vllm.v1.attention.backends.turboquant_attn.TurboQuantMetadataBuilder"
    assert list(checked_code([run])[builder]) == [f"{run.cases[0].engine} with a patch"]


def copy_of_vllm(folder, version=VLLM):
    """Its Python files are copies, and its large ones links."""

    def copy(source, target):
        (shutil.copy2 if source.endswith((".py", ".pyc")) else os.symlink)(source, target)

    shutil.copytree(PACKAGE, folder / "vllm", copy_function=copy)
    info = shutil.copytree(f"{PACKAGE}-{VLLM}.dist-info", folder / f"vllm-{version}.dist-info")
    text = (info / "METADATA").read_text()
    (info / "METADATA").write_text(text.replace(f"Version: {VLLM}", f"Version: {version}", 1))
    return environment(PYTHONPATH=f"{folder}:{SOURCE}")


def test_a_later_release_is_green_and_still_proves_the_bug(tmp_path):
    status, output = call(RUN, tmp_path, copy_of_vllm(tmp_path, "9.0.0"))
    run = read_run(tmp_path / "results/latest")
    assert (status, run.environment.vllm) == (0, "9.0.0"), output
    assert list(map(outcomes, run.cases)) == [
        ("known", (PROVED, "proved")),
        ("known", (IN_THE_SCHEDULER, "proved")),
    ]


def test_a_vllm_with_a_bug_s_patch_is_green_and_the_run_says_that_it_seems_fixed(tmp_path):
    env = copy_of_vllm(tmp_path)
    patch = ["patch", "-p1", "-i", BUGS / PROVED / PATCH]
    subprocess.run(patch, cwd=tmp_path, check=True)
    status, output = call(RUN, tmp_path, env)
    assert status == 0 and f"The known bug {PROVED} seems fixed" in output, output
    assert [case.verdict for case in read_run(tmp_path / "results/latest").cases] == [
        "pass",
        "known",
    ]


def test_a_draft_model_s_crash_on_a_padding_row_is_proved_by_its_patch(start):
    run = start("", "FULL_AND_PIECEWISE", setup="drafter", sizes=(32,), seats=8)
    assert kinds(run("8q1s5,7q2")) == ["crash"]
    met = with_known_failures(run).bugs
    assert [(bug.name, bug.outcome) for bug in met] == [("draft-model-padding", "proved")]
