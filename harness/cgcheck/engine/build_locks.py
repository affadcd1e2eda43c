"""Has each Triton kernel built once, however many engines want it. FlashInfer locks its own."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import triton.compiler

from cgcheck.engine.hooks import table as hooks


def lock_builds(folder: Path) -> None:
    """Whoever comes second waits, and then finds the kernel in Triton's cache."""

    def alone(name: str, build: Callable[[], Any]) -> Any:
        # The lock ends with its process, so an engine that dies holds nobody up.
        with filelock.FileLock(folder / f"{name}.lock"):
            return build()

    def compile_kernel(original: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(src, triton.compiler.ASTSource):
            return original(src, *args, **kwargs)
        return alone(src.hash(), lambda: original(src, *args, **kwargs))

    def compile_launcher(original: Any, src: str, *args: Any, **kwargs: Any) -> Any:
        name = hashlib.sha256(src.encode()).hexdigest()
        return alone(name, lambda: original(src, *args, **kwargs))

    hooks.TRITON_COMPILE.around(compile_kernel)
    hooks.TRITON_COMPILE.around(compile_kernel, on=triton)  # Inductor goes by this name.
    if hooks.TRITON_LAUNCHER.exists():
        hooks.TRITON_LAUNCHER.around(compile_launcher)
