"""Where cgcheck and the kernels' compilers keep what they have built."""

import os
from pathlib import Path

ROOT = "CGCHECK_CACHE"
_COMPILERS = {
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
    "TRTLLM_DG_CACHE_DIR": "tensorrt_llm",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUTE_DSL_CACHE_DIR": "cute",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention",
    "CUDA_CACHE_PATH": "driver",
}
VARIABLES = (ROOT, *_COMPILERS)


def cache_folder() -> Path:
    """cgcheck's own."""
    return Path(_root() or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cgcheck")


def compiler_caches() -> dict[str, str]:
    """The variables that put all of them into one folder, if one is named. The user's own stay."""
    if not (root := _root()):
        return {}
    return {name: os.environ.get(name) or str(root / part) for name, part in _COMPILERS.items()}


def _root() -> Path | None:
    return Path(given).expanduser().absolute() if (given := os.environ.get(ROOT)) else None
