"""What a long run needs of this machine. It imports neither PyTorch nor vLLM."""

import importlib.util
import os
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from cgcheck.core.caches import cache_folder
from cgcheck.core.errors import BrokenRun
from cgcheck.core.text import counted
from cgcheck.planning.gpus import Gpu, newest_cuda, visible_gpus
from cgcheck.planning.machine import GPU_BYTES_AN_ENGINE, HOST_BYTES_AN_ENGINE, engines_that_fit
from cgcheck.process.mps_keeper import CONTROL
from cgcheck.process.resources import GIB, free_host_bytes, read, usable_cores
from cgcheck.process.variables import engine_variables, replaces_the_allocator

_LEAST_DISK = 2 * GIB
_NCCL_THAT_SHARES = Version("2.30")


class Sign(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    """A problem breaks a run. With a warning, it is slower or checks less."""
    topic: str
    seen: str
    remedy: str = ""


def signs(emulate: bool) -> Iterator[Sign]:
    gpus: tuple[Gpu, ...] = ()
    try:
        gpus = () if emulate else visible_gpus()
        yield _gpus(gpus, emulate)
    except BrokenRun as error:
        yield Sign("problem", "GPU", str(error))
    yield _vllm()
    yield _memory(gpus)
    yield from map(_disk, (cache_folder(), Path(tempfile.gettempdir()), Path.cwd()))
    if gpus:
        variables = engine_variables()
        yield from (_cuda(), _cubins(), _nvcc(variables), *_compilers(variables), _nccl(len(gpus)))
        yield _sharing(gpus)
    if gpus and replaces_the_allocator():
        seen = "cudaMallocAsync cannot list its blocks, so engines use PyTorch's own allocator"
        yield Sign("warning", "allocator", seen, "unset it if that is what your servers do")


def _gpus(gpus: tuple[Gpu, ...], emulate: bool) -> Sign:
    if not gpus:
        remedy = "" if emulate else "gate a merge on an NVIDIA GPU"
        return Sign("ok" if emulate else "warning", "GPU", "none, so runs are emulated", remedy)
    free = max(gpu.free_bytes for gpu in gpus)
    seen = f"{len(gpus)} {gpus[0].name}, driver {gpus[0].driver}, {free / GIB:.0f} GiB free"
    if free < GPU_BYTES_AN_ENGINE:
        remedy = f"an engine needs {GPU_BYTES_AN_ENGINE // GIB} GiB; stop what else runs there"
        return Sign("problem", "GPU", seen, remedy)
    return Sign("ok", "GPU", seen + (", shared with the host" if gpus[0].unified else ""))


def _vllm() -> Sign:
    if not (version := _version("vllm")):
        return Sign("problem", "vLLM", "not installed", "install it into this environment")
    installed = next(iter(metadata.distributions(name="cgcheck")), None)
    for needed in map(Requirement, (installed.requires if installed else None) or ()):
        if needed.name == "vllm" and not needed.specifier.contains(version, prereleases=True):
            return Sign("problem", "vLLM", version, f"install {needed}")
    return Sign("ok", "vLLM", f"{version}, with PyTorch {_version('torch')}")


def _memory(gpus: tuple[Gpu, ...]) -> Sign:
    free, workers = free_host_bytes(), counted(engines_that_fit(gpus), "worker")
    seen = f"{counted(usable_cores(), 'core')} and {free / GIB:.0f} GiB free: up to {workers}"
    if free < HOST_BYTES_AN_ENGINE:
        remedy = f"an engine needs {HOST_BYTES_AN_ENGINE // GIB} GiB; raise the container's limit"
        return Sign("problem", "host", seen, remedy)
    return Sign("ok", "host", seen)


def _disk(folder: Path) -> Sign:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    moved = "or move it with CGCHECK_CACHE, TMPDIR or --results"
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Sign("problem", "disk", f"{folder} cannot be written to", f"allow that, {moved}")
    free = shutil.disk_usage(nearest).free
    seen = f"{free / GIB:.1f} GiB free in {folder}"
    if free < _LEAST_DISK:
        return Sign("problem", "disk", seen, f"make room for {_LEAST_DISK // GIB} GiB, {moved}")
    return Sign("ok", "disk", seen)


def _cuda() -> Sign:
    """Within a major version, CUDA runs on an older driver."""
    torch = importlib.util.find_spec("torch")
    source = read(Path(torch.origin).with_name("version.py")) if torch and torch.origin else ""
    if not (built := re.search(r"^cuda\b.*= ['\"](\d+)\.(\d+)", source, re.MULTILINE)):
        return Sign("problem", "CUDA", "PyTorch is not built for it", "install vLLM's CUDA build")
    major, minor = newest_cuda()
    seen = f"PyTorch is built for {built[1]}.{built[2]}, and the driver has {major}.{minor}"
    if int(built[1]) > major:
        return Sign("problem", "CUDA", seen, f"update the driver, or install for CUDA {major}")
    return Sign("ok", "CUDA", seen)


def _cubins() -> Sign:
    if version := _version("flashinfer-cubin"):
        if version == (own := _version("flashinfer-python")):
            return Sign("ok", "cubins", f"FlashInfer's are installed, {version}")
        seen = f"those of FlashInfer {version} are installed, and it is {own or 'missing'}"
    elif os.environ.get("FLASHINFER_NO_DOWNLOAD"):
        seen = "FlashInfer's are not installed, and FLASHINFER_NO_DOWNLOAD forbids to fetch them"
    else:
        seen = "FlashInfer's are not installed, so XQA and Blackwell's kernels need the network"
    return Sign("warning", "cubins", seen, "run `vllm download-kernels`")


def _nvcc(variables: dict[str, str]) -> Sign:
    """Where FlashInfer looks."""
    home = variables.get("CUDA_HOME") or variables.get("CUDA_PATH")
    path = f"{home}/bin" if home else f"{variables['PATH']}{os.pathsep}/usr/local/cuda/bin"
    if found := shutil.which("nvcc", path=path):
        return Sign("ok", "nvcc", found)
    seen = f"not in {path if home else 'PATH'}; FlashInfer and DeepGEMM build kernels with it"
    return Sign("problem", "nvcc", seen, "install the CUDA toolkit, and set CUDA_HOME to it")


def _compilers(variables: dict[str, str]) -> Iterator[Sign]:
    for topic, names, remedy in (
        ("ninja", ["ninja"], "pip install ninja"),
        ("C compiler", [variables["CC"]] if "CC" in variables else ["gcc", "clang"], "install gcc"),
        ("C++ compiler", [variables.get("CXX", "c++")], "install g++"),
    ):
        found = next(filter(None, (shutil.which(n, path=variables["PATH"]) for n in names)), None)
        missing = Sign("problem", topic, f"{' or '.join(names)} is not in PATH", remedy)
        yield Sign("ok", topic, found) if found else missing
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield Sign("problem", "Python.h", "missing, and Triton needs it", "install python3-dev")


def _nccl(gpus: int) -> Sign:
    version = _version("nvidia-nccl-cu13") or _version("nvidia-nccl-cu12")
    if gpus == 1 and version and Version(version) < _NCCL_THAT_SHARES:
        remedy = f"install NCCL {_NCCL_THAT_SHARES}, or pass -k 'not (tp2 or dp2 or dcp2)'"
        return Sign("problem", "NCCL", f"with {version}, ranks cannot share one GPU", remedy)
    return Sign("ok", "NCCL", version or "the system's")


def _sharing(gpus: tuple[Gpu, ...]) -> Sign:
    if any(gpu.exclusive for gpu in gpus):
        seen = "EXCLUSIVE_PROCESS, so engines run one at a time, and ranks cannot share a GPU"
        return Sign("warning", "compute mode", seen, "run `nvidia-smi -c DEFAULT` if you may")
    if found := shutil.which(CONTROL):
        return Sign("ok", "MPS", found)
    seen = f"{CONTROL} is not in PATH, so engines take turns on the GPU, which is slower"
    return Sign("warning", "MPS", seen, "install the driver's compute utilities")


def _version(package: str) -> str:
    return next((each.version for each in metadata.distributions(name=package)), "")
