"""vLLM imports this in every process wherever cgcheck is installed, so it imports nothing heavy."""

import importlib
import os
import sys

VARIABLE = "CGCHECK_WATCH"
"""The folder for the results. Without it, the plugin does nothing."""
NAME = "cgcheck_watch"


def register() -> None:
    if not (folder := os.environ.get(VARIABLE)):
        return
    try:
        from pathlib import Path

        from cgcheck.results.folder import OF_A_WATCH, check_nothing_is_lost
        from cgcheck.watch.worker import WatchedWorker

        check_nothing_is_lost(Path(folder), OF_A_WATCH)
        attach = importlib.import_module("cgcheck.engine.observe.live.attach").attach
        attach(lambda: WatchedWorker(folder))
    except Exception as error:
        print(f"cgcheck watch: turned off by {error!r}", file=sys.stderr)
