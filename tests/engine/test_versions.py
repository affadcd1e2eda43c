"""What cgcheck assumes of vLLM, against the installed release and against one that has moved on."""

import json
import re
import sys
import tomllib

import pytest
from msgspec.structs import replace

from cgcheck.core.errors import BrokenRun
from cgcheck.core.spec import ReleaseRules
from cgcheck.core.step import Query, Step
from cgcheck.engine.hooks.hook import Hook
from cgcheck.engine.hooks.lookup import unmet
from cgcheck.engine.hooks.startup import HOOKS
from cgcheck.planning.promised_mode import why_unsupported
from cgcheck.scenarios.scenario import short_form
from tests.engines import VLLM
from tests.processes import CGCHECK, CHECKOUT, SOURCE, call, environment
from tests.release_table import RELEASES
from tests.samples import engine

MOVED_ON = """
import importlib.machinery

load = importlib.machinery.SourceFileLoader.exec_module

def load_and_change(loader, module):
    load(loader, module)
    if module.__name__ == "vllm.v1.worker.gpu.model_runner":
        del module.build_slot_mappings_by_layer
        module.GPUModelRunner = type("GPUModelRunner", (), {})
    if module.__name__ == "vllm.v1.worker.gpu.mm.rope":
        module.RopeState = type("RopeState", (), {})

importlib.machinery.SourceFileLoader.exec_module = load_and_change
"""


def test_the_installed_vllm_has_all_that_cgcheck_hooks_or_reads():
    code = (
        "from cgcheck.engine.emulation.patches import install; install();"
        "from cgcheck.engine.hooks.startup import *;"
        "due = (hook for hook in HOOKS.values() if hook.needed_for != 'if present');"
        "print((is_current(), missing_internals(True), [g for hook in due for g in hook.gaps()]))"
    )
    status, output = call([sys.executable, "-c", code], CHECKOUT, environment(TRITON_INTERPRET="1"))
    assert status == 0 and "(True, '', [])" in output, output


def test_every_hook_of_the_table_is_attached_somewhere():
    source = "".join(file.read_text() for file in (SOURCE / "cgcheck/engine").rglob("*.py"))
    assert set(re.findall(r"\bhooks\.([A-Z_0-9]+)\b", source)) == set(HOOKS)


def test_a_hook_in_a_with_statement_is_undone_and_a_missing_name_is_an_error():
    with Hook("json:JSONDecoder.decode(s)", "A test.").returns("patched"):
        assert json.loads("1") == "patched"
    assert json.loads("1") == 1
    with pytest.raises(BrokenRun, match=r"has no json\.absent"):
        Hook("json:absent", "A test.").returns(None)


def test_modules_classes_attributes_and_parameters_are_each_missed_by_name():
    assumed = {
        "json.absent": "anything",
        "json:Absent": "anything",
        "json": "dumps(indent,colour) JSONDecoder.absent",
        "json:JSONDecoder": "decode strict",
    }
    assert unmet(assumed) == [
        "the module json.absent",
        "json.Absent",
        "the parameter colour of json.dumps",
        "json.JSONDecoder.absent",
    ]


def test_a_run_on_a_vllm_whose_internals_moved_stops_and_names_them_all(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(MOVED_ON)
    env = environment(PYTHONPATH=f"{SOURCE}:{tmp_path}")
    status, output = call([*CGCHECK, "run"], tmp_path, env)
    assert status == 3 and not (tmp_path / "results").exists() and "from outside" not in output
    hooked = "GPUModelRunner.capture_model", "model_runner.build_slot_mappings_by_layer"
    only_read, absent_from_older_releases = "RopeState.positions", "GPUModelRunner.draft_context"
    assert all(name in output for name in (*hooked, only_read, absent_from_older_releases))


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ("slot-mappings-made-elsewhere", "a step without build_slot_mappings_by_layer"),
        ("batch-loses-a-field", "cgcheck does not fit this vLLM: AttributeError"),
        ("batch-lacks-a-field-that-is-only-read", "has no attribute 'seq_lens'"),
    ],
)
def test_a_change_that_shows_only_in_a_step_is_an_error_and_no_fault(start, patch, cause):
    case = start(patch, "NONE")("q2")
    assert (case.verdict, case.findings) == ("error", ()) and cause in case.reason


def test_a_release_that_drops_graphs_wider_than_max_num_seqs_is_not_held_to_them():
    decodes = engine("FULL_AND_PIECEWISE")
    limits = replace(decodes.setup.limits, max_num_seqs=6)
    decodes = replace(decodes, setup=replace(decodes.setup, limits=limits))
    four, five = short_form(None, ["4q1s2", "5q1s9"]).steps
    older = ReleaseRules(narrows_wide_graphs=False)
    assert (
        why_unsupported(decodes, "ALWAYS", [five])
        is why_unsupported(decodes, "ALWAYS", [four], older)
        is None
    )
    assert "this wide" in why_unsupported(decodes, "ALWAYS", [five], older)


def test_a_release_that_keeps_prompt_chunks_out_of_decode_graphs_is_not_held_to_them():
    step, decodes = Step((Query(0, 5, 1, decode=False),)), engine("FULL_AND_PIECEWISE")
    assert why_unsupported(decodes, "ALWAYS", [step]) is None
    assert "prompt chunk" in why_unsupported(
        decodes, "ALWAYS", [step], ReleaseRules(decodes_prompt_tokens=False)
    )


def test_make_releases_covers_all_from_the_oldest_supported_release_to_the_installed_one():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert f"vllm>={RELEASES[0]}" in project["dependencies"] and RELEASES[-1] == VLLM
    manual = (CHECKOUT / "docs/machines.md").read_text()
    assert all(f"| {release} | pass |" in manual for release in RELEASES)
