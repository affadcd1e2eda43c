"""Run the matrix; `cgcheck run --help` lists the options."""

import os
from pathlib import Path

from harness.planning.arguments import attach_paths


def run(arguments: list[str]) -> int:
    import pytest

    from harness.planning.matrix import CASES

    workers = [] if any(a.startswith(("--tx", "no:xdist")) for a in arguments) else ["-n", "auto"]
    # The settings and conftest.py of the user's folder are not meant for this run.
    # Each path is attached to its option, because xdist sends no bare path through a gateway.
    isolated = [
        *("-p", "harness.plugin", "--cgcheck-run", f"--config-file={os.devnull}"),
        *(f"--rootdir={CASES}", f"--confcutdir={CASES}", "--noconftest"),
        *("--import-mode=importlib", "--assert=plain"),
        *("-o", f"cache_dir={Path('.pytest_cache').resolve()}"),
    ]
    return pytest.main([*isolated, *workers, *attach_paths(arguments)])
