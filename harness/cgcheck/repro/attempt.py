"""Runs a script, as whoever gets it would."""

import itertools
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cgcheck.core.secrets import masked, secret_variables
from cgcheck.core.text import without_numbers
from cgcheck.process.python import python_calling
from cgcheck.process.trees import guarded
from cgcheck.process.variables import engine_variables

_SECONDS = 3600
_LINES = 9
_RAISED = re.compile(r"(?:\w+\.)*([A-Z]\w+(?:: .*)?)")
_RANK = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
"""Once a process group exists, PyTorch puts this before each line of a traceback."""
_ILLEGAL_ACCESS = "illegal memory access"
"""Whichever library waits for the GPU next reports it, in words of its own."""
_COMPARED = 80
_WATCHDOG = re.compile(r"^Timeout \([\d:]+\)!$", re.MULTILINE)
_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_EMULATED = "cgcheck.engine.entry.run_emulated"


class Attempt(NamedTuple):
    status: int | None
    """None if it has not ended."""
    output: str
    log: str

    @property
    def hung(self) -> bool:
        """Its own watchdog has ended it."""
        return bool(_WATCHDOG.search(self.log))

    def traceback_of(self, cause: str) -> str:
        """Its last lines, if the script has raised the exception that `cause` names."""
        for exception, traceback in _exceptions(self.log):
            same = without_numbers(exception)[:_COMPARED].rstrip(". ") in without_numbers(cause)
            if same or (_ILLEGAL_ACCESS in exception and _ILLEGAL_ACCESS in cause):
                return traceback
        return ""


def attempt(script: Path, gpu: str | None, *arguments: str) -> Attempt:
    """Without a GPU, cgcheck's emulation is loaded first."""
    python = [sys.executable, "-P"] if gpu else python_calling(_EMULATED)
    command = [*python, str(script), *arguments]
    variables = engine_variables() | secret_variables() | _OFFLINE
    variables |= {"CUDA_VISIBLE_DEVICES": gpu or ""}
    # vLLM's log then stays out of the script's own output.
    variables |= {"VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with guarded(command, env=variables, text=True, errors="replace", **pipes) as process:
        try:
            printed, log = map(masked, process.communicate(timeout=_SECONDS))
        except subprocess.TimeoutExpired:
            return Attempt(None, f"it did not end within {_SECONDS} s", "")
    if timeout := _WATCHDOG.search(log):
        return Attempt(process.returncode, timeout[0], log)
    died = process.returncode == 1
    output = "\n".join((log if died else printed).splitlines()[-_LINES:])
    if died:  # The shutdown's warnings and exceptions follow the first one.
        output = next((traceback for _, traceback in _exceptions(log)), output)
    return Attempt(process.returncode, output, log)


def _exceptions(log: str) -> Iterator[tuple[str, str]]:
    """Each one's type and first line, and the end of its traceback."""
    lines = _RANK.sub("", log).splitlines()
    for end, (frame, line) in enumerate(itertools.pairwise(lines), 2):
        if frame.startswith("  ") and (raised := _RAISED.fullmatch(line)):
            yield raised[1], "\n".join(lines[max(0, end - _LINES) : end])
