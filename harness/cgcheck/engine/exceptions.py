"""Says what an exception in an engine's process means."""

import bdb
import re
import traceback
from pathlib import Path

import torch
from pydantic import ValidationError
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImplBase, AttentionMetadataBuilder

import cgcheck
from cgcheck.core.errors import BrokenRun
from cgcheck.core.secrets import masked, message_of
from cgcheck.core.text import abridged
from cgcheck.engine.source_line import origin
from cgcheck.process.messages import Raised

_LONGEST_CAUSE = 600
_WEIGHTS = Path(__file__).parent / "models/weights"
_DRIVE, _SHAPES = Path(__file__).parent / "drive", re.compile(r"\bshapes?\b|size of (the )?tensor")
_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED")
"""Through PyTorch's stable ABI, which vLLM's kernels use, an error keeps only its text."""
_TROUBLES = {
    r"No space left on device|Disk quota exceeded": "make room, as `cgcheck doctor` shows",
    r"Could not find nvcc|Failed to find C compiler|Python\.h: No such file"
    r"|No such file or directory: '[^']*\b(ninja|nvcc|ptxas|gcc|cc|c\+\+)'"
    r"|\b(ninja|nvcc|gcc|c\+\+): (command )?not found": "`cgcheck doctor` says what to install",
    r"Killed signal terminated program|died due to signal 9": "a compiler was killed, as for a "
    "lack of memory; lower MAX_JOBS",
    r"device\(s\) is/are busy or unavailable|CUDA_ERROR_DEVICE_UNAVAILABLE": "a GPU in "
    "EXCLUSIVE_PROCESS mode takes one process at a time; see `cgcheck doctor`",
    r"Artifact not found locally|Failed to (download|load) (cubin|artifact)": "run `vllm "
    "download-kernels`",
}
"""By what a build prints, the machine's troubles and their remedies."""


def raised(error: BaseException) -> Raised:
    """Ending a broken capture raises too, so the exception that came first is named as well."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    cause = "; then ".join(dict.fromkeys(_one_line(link) for link in (chain[-1], error)))
    if any(isinstance(link, bdb.BdbQuit) for link in chain):
        return Raised("a debugger has ended; a breakpoint needs `cgcheck run --debug`", "error")
    if _is_refusal(error):
        return Raised(_one_line(error), "refusal")
    if place := _misfit(error):
        return Raised(f"cgcheck does not fit this vLLM: {cause} ({place})", "error")
    texts = "\n".join(map(message_of, chain))
    for sign, remedy in _TROUBLES.items():
        if found := re.search(f"^.*({sign}).*$", texts, re.MULTILINE):
            return Raised(f"{abridged(found[0].strip(), _LONGEST_CAUSE)}; {remedy}", "error")
    if any(map(_is_out_of_memory, chain)):
        return Raised(cause, "error", out_of_memory=True)
    if isinstance(error, ImportError) or any(isinstance(link, BrokenRun) for link in chain):
        return Raised(cause, "error")
    if _WEIGHTS in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parents:
        return Raised(f"cgcheck cannot draw this model's weights: {cause}", "error")
    line = origin(chain)
    return Raised(f"{cause.rstrip('.')}. {line}" if line else cause, exception=_one_line(chain[-1]))


def _is_out_of_memory(error: BaseException) -> bool:
    short = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return short or bool(_OUT_OF_MEMORY.search(str(error)))


def _is_refusal(error: BaseException) -> bool:
    """A backend or a model may pass vLLM's validation, and turn the setup down as it is made.

    Those in Triton raise a ValueError for the types that a GPU without fp8 lacks.
    """
    old_gpu = current_platform.is_cuda() and not current_platform.supports_fp8()
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    made = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
    if isinstance(made, AttentionImplBase | AttentionMetadataBuilder):
        return isinstance(error, NotImplementedError) or (old_gpu and isinstance(error, ValueError))
    return isinstance(error, NotImplementedError) and hasattr(made, "compute_logits")


def _misfit(error: BaseException) -> str:
    """Where cgcheck's own code asked for an attribute, a signature or a shape that is not there."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    package, folders = Path(cgcheck.__file__).parent, Path(last.filename).parents
    # Elsewhere cgcheck stands in for kernels, which a backend may call with wrong shapes.
    shapes = _DRIVE in folders and isinstance(error, RuntimeError) and _SHAPES.search(str(error))
    if shapes or (isinstance(error, AttributeError | TypeError) and package in folders):
        return f"{Path(last.filename).relative_to(package.parent)}:{last.lineno}"
    return ""


def cause_of(error: BaseException) -> str:
    """Of pydantic's errors, the causes without the heading and the dump of the input."""
    if not isinstance(error, ValidationError):
        return message_of(error)
    return masked("; ".join(each["msg"] for each in error.errors()))


def _one_line(error: BaseException) -> str:
    first_line = next(iter(cause_of(error).strip().splitlines()), "")
    if isinstance(error, BrokenRun):
        return first_line
    return f"{type(error).__name__}: {first_line}"[:_LONGEST_CAUSE].removesuffix(": ")
