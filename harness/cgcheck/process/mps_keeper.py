"""Starts an MPS server, and stays behind to end it once its file is gone.

That file is in the launcher's folder, which goes however a run ends.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from cgcheck.process.trees import end_tree

CONTROL, PIPES = "nvidia-cuda-mps-control", "CUDA_MPS_PIPE_DIRECTORY"
SERVING = "serving"
_FIRST_CLIENT = """
import ctypes as c, sys
cuda = c.CDLL("libcuda.so.1")
sys.exit(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(c.byref(c.c_void_p()), 0))
"""
_SECONDS_TO_START, _SECONDS_BETWEEN_LOOKS = 20, 0.05


def main(pipes: str, uuid: str) -> None:
    """Returns once a client has been served, or has not."""
    folder = Path(pipes)
    os.environ.update({PIPES: pipes, "CUDA_MPS_LOG_DIRECTORY": pipes})
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    settled, settle = os.pipe()
    if os.fork():
        os.close(settle)
        os.read(settled, 1)
        return
    control = psutil.Popen([CONTROL, "-f"])
    try:
        _serve_a_client(folder, control)
        (folder / SERVING).touch()
        os.close(settle)
        while (folder / SERVING).exists():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        end_tree(control)  # Its own `quit` would wait for the clients, and needs the folder.


def _serve_a_client(folder: Path, control: psutil.Popen) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while not (folder / "control").exists():
        if control.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"{CONTROL} has not started")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    subprocess.run([sys.executable, "-c", _FIRST_CLIENT], timeout=_SECONDS_TO_START, check=True)
