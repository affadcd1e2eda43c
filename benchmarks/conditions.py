"""The conditions that `make bench` can put a run under."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from msgspec.structs import replace

from cgcheck.core.caches import VARIABLES
from cgcheck.planning.assignment import fits
from cgcheck.planning.gpus import visible_gpus
from cgcheck.planning.inventory import installed_vllm
from cgcheck.planning.matrix import Matrix
from cgcheck.results.run import read_run
from cgcheck.scenarios.file import scenario_file
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.script import script_of

CASES_OF = "CGCHECK_CASES_OF"
_HOG = """
import sys, torch
spare = [torch.cuda.mem_get_info(n)[0] - int(sys.argv[1]) for n in range(torch.cuda.device_count())]
held = [torch.empty(max(0, size), dtype=torch.uint8, device=n) for n, size in enumerate(spare)]
print("full", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def cold_caches() -> Iterator[None]:
    """The machine's own caches are left as they are."""
    with tempfile.TemporaryDirectory() as folder:
        empty = {name: str(Path(folder, name)) for name in VARIABLES}
        with mock.patch.dict("os.environ", empty):
            yield


@contextlib.contextmanager
def vllm_checkout() -> Iterator[Path]:
    """A folder with a git checkout of the installed vLLM, whose Python files may be edited."""

    def copy(source: str, target: str) -> None:
        (shutil.copy2 if source.endswith((".py", ".pyc")) else os.symlink)(source, target)

    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(installed_vllm(), (folder := Path(name)) / "vllm", copy_function=copy)
        (folder / ".gitignore").write_text("__pycache__\n")
        git = "git", "-c", "user.name=cgcheck", "-c", "user.email=", "-c", "gc.auto=0"
        for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
        yield folder


@contextlib.contextmanager
def little_gpu_memory(gigabytes: float) -> Iterator[None]:
    """Another process holds the rest of each GPU."""
    if not visible_gpus():
        sys.exit("--free-gpu needs a GPU")
    command = [sys.executable, "-c", _HOG, str(int(gigabytes * 1e9))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hog:
        if not (hog.stdout and hog.stdout.readline()):
            sys.exit("the GPU could not be filled")
        yield


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """As a plugin, this leaves only the cases of the results that `CASES_OF` names."""
    wanted = {case.id for case in read_run(Path(os.environ[CASES_OF])).cases}
    items[:] = [item for item in items if item.callspec.id in wanted]


def multiplied(matrix: Matrix, times: int) -> str:
    """A scenario file. Copies have longer contexts where they can, and so other tokens."""
    return scenario_file(
        replace(_shifted(matrix, scenario, copy), name=f"{scenario.name} copy {copy}")
        for copy in range(times)
        for scenario in matrix.scenarios
    )


def _shifted(matrix: Matrix, scenario: Scenario, by: int) -> Scenario:
    script = script_of(scenario)
    contexts = {request: size and size + by for request, size in script.contexts.items()}
    shifted = script._replace(contexts=contexts).scenario()
    return (
        shifted if shifted and not scenario.engine and fits(matrix.entries, shifted) else scenario
    )
