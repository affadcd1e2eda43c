"""vLLM imports this in every process wherever cgcheck is installed, so it imports nothing heavy."""

import importlib
import os
import sys

from cgcheck.core.watching import FOLDER, OUTPUTS


def register() -> None:
    if not (folder := os.environ.get(FOLDER)):
        return
    try:
        from pathlib import Path

        from cgcheck.results.folder import OF_A_WATCH, check_nothing_is_lost
        from cgcheck.session.live.environment import read_outputs
        from cgcheck.session.live.worker import WatchedWorker

        check_nothing_is_lost(Path(folder), OF_A_WATCH)
        outputs = read_outputs(os.environ.get(OUTPUTS, ""))
        attach = importlib.import_module("cgcheck.engine.watching").attach
        attach(lambda: WatchedWorker(folder, outputs), outputs)
    except Exception as error:
        print(f"cgcheck watch: turned off by {error!r}", file=sys.stderr)
