"""Runs a script, as whoever gets it would."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import harness
from harness.process.variables import engine_variables

_SECONDS = 3600
_LINES = 9
_RAISED = re.compile(r"\wError\b(:|$)")
_WATCHDOG = re.compile(r"^Timeout \([\d:]+\)!$", re.MULTILINE)
_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_EMULATED = (
    f"import sys; sys.path.append({str(Path(harness.__file__).parents[1])!r}); "
    "from harness.engine.entry import run_emulated; run_emulated()"
)


class Attempt(NamedTuple):
    status: int | None
    """None if it has not ended."""
    output: str
    log: str

    @property
    def hung(self) -> bool:
        """Its own watchdog has ended it."""
        return bool(_WATCHDOG.search(self.log))


def attempt(script: Path, gpu: str | None, *arguments: str) -> Attempt:
    """Without a GPU, cgcheck's emulation is loaded first."""
    command = [sys.executable, "-P", *([] if gpu else ["-c", _EMULATED]), str(script), *arguments]
    variables = engine_variables() | _OFFLINE | {"CUDA_VISIBLE_DEVICES": gpu or ""}
    # vLLM's log then stays out of the script's own output.
    variables |= {"VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    try:
        done = subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Attempt(None, f"it did not end within {_SECONDS} s", "")
    if timeout := _WATCHDOG.search(done.stderr):
        return Attempt(done.returncode, timeout[0], done.stderr)
    lines = (done.stderr if done.returncode == 1 else done.stdout).splitlines()
    # Warnings of the shutdown follow an exception.
    end = max((n + 1 for n, line in enumerate(lines) if _RAISED.search(line)), default=len(lines))
    return Attempt(done.returncode, "\n".join(lines[:end][-_LINES:]), done.stderr)
