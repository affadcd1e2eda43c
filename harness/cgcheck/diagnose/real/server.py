"""The user's `vllm serve`, on loopback and a free port, with the plugin in each worker."""

import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from cgcheck.core.live import Outputs
from cgcheck.core.secrets import masked, revealed
from cgcheck.process.trees import guarded
from cgcheck.session.live.environment import watching

LOOPBACK = "127.0.0.1"
_PLAIN_TCP = ("--uds", "", "--ssl-keyfile", "", "--ssl-certfile", "")
"""The last value of a flag wins, also over a file of `--config`."""
_VLLM, _EMULATED = "vllm.entrypoints.cli.main", "cgcheck.engine.emulated_server"
_ON_STANDBY = """
import importlib, json, sys
program = sys.modules["__main__"] = importlib.import_module(sys.argv[1])
import vllm.entrypoints.cli.serve
sys.argv = [program.__file__, *json.load(sys.stdin)]
program.main()
"""
"""The flags come through a pipe, which also keeps their secrets out of `ps`."""
_RESULTS, _LOG = "results", "log"
_TAIL_BYTES, _LOG_BYTES = 1 << 12, 1 << 22
_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) )?(\w+ [\d-]+ [\d:]+ \[\S+\] )?")


class Server:
    def __init__(self, process: "subprocess.Popen[bytes]", own: Path) -> None:
        self.process, self.address, self.key = process, "", secrets.token_hex(16)
        self.folder, self._log = own / _RESULTS, own / _LOG

    def start(self, arguments: Sequence[str]) -> None:
        """Only where it listens is changed. Its own key guards what the line's key would."""
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        self.address = f"http://{LOOPBACK}:{port}"
        own = "--host", LOOPBACK, "--port", str(port), *_PLAIN_TCP, "--api-key", self.key
        assert self.process.stdin
        # A process that has died is reported with its log, like any server that does not start.
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(json.dumps(["serve", *revealed(arguments), *own]).encode())

    @property
    def log(self) -> str:
        return masked(self._tail(_LOG_BYTES))

    @property
    def latest_line(self) -> str:
        """While weights load, that is vLLM's progress bar, with its estimate."""
        lines = filter(None, map(str.strip, re.split(r"[\r\n]", self._tail(_TAIL_BYTES))))
        return _PREFIX.sub("", masked(["", *lines][-1]))

    def children(self) -> list[str]:
        with contextlib.suppress(psutil.Error):
            return [each.name() for each in psutil.Process(self.process.pid).children(True)]
        return []

    def _tail(self, size: int) -> str:
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - size))
            return file.read().decode(errors="replace")


@contextlib.contextmanager
def on_standby(emulated: bool) -> Iterator[Server]:
    """A process that imports vLLM, and leaves the GPUs alone until `start`."""
    command = [sys.executable, "-P", "-c", _ON_STANDBY, _EMULATED if emulated else _VLLM]
    with tempfile.TemporaryDirectory(prefix="cgcheck-", ignore_cleanup_errors=True) as name:
        own = Path(name)
        variables = watching(own / _RESULTS, Outputs(1, thorough=True))
        with (
            (own / _LOG).open("wb") as log,
            guarded(
                command,
                env=variables | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ) as process,
        ):
            try:
                yield Server(process, own)
            finally:
                if process.poll() is not None:  # The guard cannot find a dead server's workers.
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
