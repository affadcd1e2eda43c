"""The wheel, and the command as it is installed."""

import re
import sys

import pytest

from cgcheck import __version__
from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.engine_changes import RESERVED, in_its_place
from cgcheck.planning.arguments import add_run_options
from tests.processes import CGCHECK, CHECKOUT, PYTEST, call, environment


def test_the_wheel_adds_no_plugin_to_other_pytest_runs(site):
    assert "pytest11" not in next(site.glob("*/entry_points.txt")).read_text()


def test_the_wheel_holds_one_package_and_its_licence(site):
    assert {path.name for path in site.iterdir()} == {"cgcheck", f"cgcheck-{__version__}.dist-info"}
    assert "Apache License" in next(site.glob("*.dist-info/licenses/LICENSE")).read_text()


def test_the_wheel_has_the_records_of_known_bugs_and_their_patches(site, tmp_path):
    code = "from cgcheck.bugs.records import *; print(BUGS, built_in_bugs())"
    status, output = call([sys.executable, "-c", code], tmp_path, environment(PYTHONPATH=str(site)))
    assert status == 0 and output.startswith(str(site)) and repr(built_in_bugs()) in output


def test_the_wheel_runs_and_reports_beside_a_user_s_own_harness_package(site, tmp_path):
    (tmp_path / "harness").mkdir()
    (tmp_path / "harness/__init__.py").write_text("raise ImportError('not cgcheck')")
    env = environment(PYTHONPATH=f"{tmp_path}:{site}")
    status, output = call([*CGCHECK, "run", "--mode", "EAGER", "--only", "Mixed 8"], tmp_path, env)
    assert status == 0 and "1 pass" in output and str(site) in output
    assert call([*CGCHECK, "report", "--html", "page.html"], tmp_path, env)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [(["--help"], "backends"), (["--version"], __version__), (["run", "--help"], "--require-gpu")],
)
def test_help_and_version_answer_without_torch(tmp_path, arguments, answer):
    env = environment(PYTHONPROFILEIMPORTTIME="1")
    status, output = call([*CGCHECK, *arguments], tmp_path, env)
    assert status == 0 and answer in output and not re.search(r"\| +(torch|vllm)\b", output)


def test_the_help_of_run_is_short_and_has_every_option(site, tmp_path):
    status, output = call([*CGCHECK, "run", "-h"], tmp_path, environment(PYTHONPATH=str(site)))
    options = []
    add_run_options(lambda name, **_: options.append(name))
    assert status == 0 and len(output.splitlines()) < 80 and output.index("--backend") < 200
    assert all(f"  {option} " in output for option in options)


@pytest.mark.parametrize(
    ("arguments", "instead"),
    [
        (["--kv-cache-dtype", "fp8"], "--engine-arg kv_cache_dtype=VALUE"),
        (["--enforce-eager"], "--mode eager"),
        (["--backends=X"], "did you mean --backend?"),
        *((["--engine-arg", f"{name}=1"], "; use ") for name in ("model", "compilation_config")),
        (["--engine-arg", "enable_eplb=true"], "`cgcheck diagnose --real`"),
    ],
)
def test_a_refused_option_names_what_to_use_in_its_place(tmp_path, arguments, instead):
    status, output = call([*CGCHECK, "run", *arguments], tmp_path)
    assert status == 4 and instead in output and "importing vLLM" not in output


def test_every_reserved_option_has_something_in_its_place():
    assert all(map(in_its_place, RESERVED))


def test_backends_says_which_can_run_and_what_each_declares(tmp_path):
    status, output = call([*CGCHECK, "backends"], tmp_path)
    assert status == 0
    assert re.search(r"^TRITON_ATTN +ALWAYS +yes$", output, re.MULTILINE)
    assert re.search(r"^TRITON_MLA +UNIFORM_\w+ +no: cannot be emulated$", output, re.MULTILINE)
    for backend, reason in {
        "ROCM_ATTN": "only on the platform rocm",
        "MINIMAX_M3_SPARSE": "only the model minimax_m3 uses it",
        "FLASH_ATTN_DIFFKV": "only the model mimo_v2 uses it",
        "ROCM_FLASHMLA_SPARSE_DSV4": "only on AMD GPUs",
    }.items():
        assert re.search(rf"^{backend} .*{reason}", output, re.MULTILINE)


def test_the_plugin_leaves_cgcheck_s_own_tests_alone():
    status, output = call([*PYTEST, "tests/checks/test_checks.py"], CHECKOUT)
    assert status == 0 and "importing vLLM" not in output
