"""The example plugin, built and installed as its author would."""

import shutil
import sys
import time
import zipfile

import pytest

from cgcheck.results.run import read_run
from tests.processes import CGCHECK, CHECKOUT, PYTEST, SOURCE, call, environment, marked

SMALL = ["--engine-arg=capture_sizes=[8]", "--engine-arg=max_num_batched_tokens=64"]
RUN = [*CGCHECK, "run", "-n", "0", "--backend", "example_attn", *SMALL]
BATCHES = ["--batch", "q1s6_q1s3", "--batch", "q1s6_q5"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    status, output = call(build, CHECKOUT / "examples/plugin")
    assert status == 0, output
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def edited(installed, folder, file, old, new):
    site = shutil.copytree(installed, folder / "site")
    source = site / "example_attention" / file
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    return environment(PYTHONPATH=f"{SOURCE}:{site}")


def test_it_passes_with_the_support_that_it_declares(installed, tmp_path):
    env = environment(PYTHONPATH=f"{SOURCE}:{installed}")
    status, output = call([*RUN, *BATCHES, "--engine", "llama"], tmp_path, env)
    assert status == 0 and "5 pass, 1 unsupported" in output
    assert "EXAMPLE_ATTN  UNIFORM_SINGLE_TOKEN_DECODE  UNIFORM_SINGLE_TOKEN_DECODE  a" in output


def test_its_own_suite_runs_under_xdist_with_the_fixture_of_the_wheel(installed, site, tmp_path):
    shutil.copytree(CHECKOUT / "examples/plugin/tests", tmp_path / "tests")
    env = environment(PYTHONPATH=f"{site}:{installed}")
    status, output = call([*PYTEST, "-n", "2", "tests"], tmp_path, env)
    assert status == 0 and "3 passed" in output, output


def test_it_fails_once_it_claims_more_also_on_the_import_of_the_run_before(installed, tmp_path):
    source = shutil.copytree(installed, tmp_path / "site") / "example_attention/backend.py"
    kept = {"CGCHECK_KEEP_IMPORT": "1", "CGCHECK_CACHE": str(tmp_path / "cache")}
    env = environment(PYTHONPATH=f"{SOURCE}:{tmp_path / 'site'}", **kept)
    command = [*RUN, *BATCHES, "--engine", "llama", "--mode", "full"]
    time.sleep(1)  # An import is not kept if a file is any younger.
    assert call(command, tmp_path, env)[0] == 0
    (socket,) = tmp_path.glob("cache/cgcheck/kept-imports-*/*")
    (template,) = marked(env)
    source.write_text(source.read_text().replace(".UNIFORM_SINGLE_TOKEN_DECODE", ".ALWAYS"))
    last_used = socket.stat().st_mtime
    status, output = call(command, tmp_path, env)
    assert socket.stat().st_mtime > last_used and template in marked(env)
    socket.unlink()
    assert status == 1 and "frozen-launch" in output
    assert "EXAMPLE_ATTN  ALWAYS                  UNIFORM_SINGLE_TOKEN_DECODE, REFUTED" in output


def test_a_layer_that_it_turns_down_is_unsupported_and_alone_is_no_pass(installed, tmp_path):
    env = edited(installed, tmp_path, "backend.py", "if self.logits_soft_cap or", "if True or")
    status, output = call([*RUN, *BATCHES, "--mode", "eager"], tmp_path, env)
    assert status == 3 and "neither a soft cap nor ALiBi" in output
    assert set(read_run(tmp_path / "results/latest").count()) == {"unsupported"}


def test_a_plugin_that_cannot_be_imported_stops_the_run(installed, tmp_path):
    env = edited(installed, tmp_path, "__init__.py", "def register", "import absent\ndef register")
    status, output = call([*CGCHECK, "run"], tmp_path, env)
    assert status == 3 and "the plugin example_attention cannot be imported" in output
    assert "No module named 'absent'" in output
