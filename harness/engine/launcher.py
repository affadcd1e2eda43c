"""Starts the one process that imports vLLM, from which every engine is forked."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
    # Before vLLM 0.33, attention stays out of breakable graphs only if this is set at the import.
    "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",
    # No network. Without the last one, NVIDIA's server would pick FlashInfer's decode kernel.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    # Nothing is sampled, and this sampler would have to be compiled first.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # Tuning compiles every variant of a kernel, and picks by timings that differ from run to run.
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
    # A cached model would hide a change to the code under test.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    # The workers already take a core each, and thread pools do not survive a fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TQDM_DISABLE": "1",
    "VLLM_LOGGING_COLOR": "0",
    "PYTHONUNBUFFERED": "1",
}
# vLLM keeps Triton without a driver only if the list of devices is empty.
_EMULATION = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
_LONGEST_SOCKET_FOLDER = 70
_SECONDS_TO_END = 30


class Launcher:
    """Its folder, which only this user can enter, holds the socket and the engines' logs."""

    def __init__(self, emulated: bool, notices: int | None = None) -> None:
        """Engines write lines about their progress to the file descriptor `notices`."""
        if notices is not None:
            os.write(notices, b"[cgcheck] importing vLLM\n")
        too_long = len(tempfile.gettempdir().encode()) > _LONGEST_SOCKET_FOLDER
        self.folder = Path(tempfile.mkdtemp(prefix="cgcheck-", dir="/tmp" if too_long else None))
        # -P keeps the user's folder off the path, where a folder named vllm would be imported.
        bootstrap = (
            f"import sys; sys.path.append({str(Path(harness.__file__).parent.parent)!r}); "
            "from harness.engine.server import main; main()"
        )
        device = "emulated" if emulated else "cuda"
        with socket.socket(socket.AF_UNIX) as listener, launcher_log(self.folder).open("w") as log:
            listener.bind(str(socket_path(self.folder)))
            listener.listen(256)
            descriptors = (listener.fileno(), log.fileno() if notices is None else notices)
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    bootstrap,
                    device,
                    self.folder,
                    *map(str, descriptors),
                ],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                env={
                    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
                    **os.environ,
                    **_ENVIRONMENT,
                    **(_EMULATION if emulated else {}),
                },
                start_new_session=True,
            )

    def close(self) -> None:
        """Returns once every engine is gone."""
        if ready_path(self.folder).exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=_SECONDS_TO_END)
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def socket_path(folder: Path) -> Path:
    return folder / "socket"


def launcher_log(folder: Path) -> Path:
    return folder / "launcher.log"


def ready_path(folder: Path) -> Path:
    """Exists once vLLM is imported."""
    return folder / "ready"
