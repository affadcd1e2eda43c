"""Has each Triton kernel built once, however many engines want it. FlashInfer locks its own."""

import fcntl
from pathlib import Path
from typing import Any

import triton.compiler

from harness.engine.hooks import around


def take_turns(folder: Path) -> None:
    """Whoever comes second waits, and then finds the kernel in Triton's cache."""

    @around(triton.compiler, "compile")
    def compile_alone(original: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(src, triton.compiler.ASTSource):
            return original(src, *args, **kwargs)
        # The lock ends with its process, so an engine that dies holds nobody up.
        with (folder / f"{src.hash()}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return original(src, *args, **kwargs)
