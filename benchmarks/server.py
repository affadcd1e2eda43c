"""A real `vllm serve` on loopback, and a client of it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cgcheck.core.ranks import ON_LOOPBACK, SHARING_A_GPU
from cgcheck.core.watching import FOLDER

VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_SECONDS_TO_START, _SECONDS_TO_END = 1800, 60
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process, self._address, self._log = process, f"http://127.0.0.1:{port}", log

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _DIRECT.open(f"{self._address}/health"):
                return
            time.sleep(0.3)
        raise RuntimeError(f"the server did not start; see {self._log}")

    def complete(self, prompts: Sequence[Sequence[int]], tokens: int) -> list[list[int]]:
        """Greedily, and exactly that many tokens for each."""
        body = {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        request = urllib.request.Request(
            f"{self._address}/v1/completions",
            json.dumps(body | {"return_token_ids": True}).encode(),
            {"Content-Type": "application/json"},
        )
        with _DIRECT.open(request) as response:
            return [choice["token_ids"] for choice in json.load(response)["choices"]]


@contextlib.contextmanager
def serving(
    arguments: Sequence[str],
    folder: Path,
    watched: bool,
    variables: Mapping[str, str] = os.environ,
    vllm: Sequence[str] = VLLM,
    options: Sequence[str] = (),
) -> Iterator[Server]:
    """`options` go to `cgcheck watch`. `folder` gets its results, and the server's log."""
    port = _free_port()
    watch = [sys.executable, "-m", "cgcheck", "watch", f"--results={folder}", *options, "--"]
    where = ["--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init"]
    folder.mkdir(parents=True, exist_ok=True)
    with (log := folder / "server.log").open("wb") as output:
        process = subprocess.Popen(
            [*(watch if watched else []), *vllm, "serve", *arguments, *where],
            stdout=output,
            stderr=output,
            env={**variables, **_OFFLINE},
            start_new_session=True,
        )
    try:
        yield Server(process, port, log)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def serving_on_two_nodes(
    arguments: Sequence[str],
    folder: Path,
    watched: bool,
    variables: Mapping[str, str] = os.environ,
    vllm: Sequence[str] = VLLM,
) -> Iterator[Server]:
    """Both are this machine, so that the two tensor-parallel ranks can share its first GPU."""
    arguments = [
        *arguments,
        *("--tensor-parallel-size=2", "--nnodes=2", f"--master-port={_free_port()}"),
        *("--disable-custom-all-reduce", "-cc.pass_config.fuse_allreduce_rms=false"),
    ]
    variables = {**variables, **ON_LOOPBACK, **SHARING_A_GPU, "GLOO_SOCKET_IFNAME": "lo"}
    second = [*arguments, "--node-rank=1", "--headless"]
    its_variables = variables | ({FOLDER: str(folder.resolve())} if watched else {})
    with (
        serving(second, folder / "second-node", False, its_variables, vllm),
        serving(arguments, folder, watched, variables, vllm) as head,
    ):
        yield head


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])
