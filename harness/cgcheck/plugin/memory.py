"""What a run leaves in the user's cache for the next: costs and footprints."""

import statistics
from collections import defaultdict
from pathlib import Path

from cgcheck.planning.changed.footprints import remember_footprints
from cgcheck.planning.costs import peaks_key, remember_costs
from cgcheck.plugin.case_message import CaseMessage
from cgcheck.results.run import Run


class Memory:
    def __init__(self, package: str) -> None:
        """`package` is vLLM's folder, if the engines run on this machine."""
        self._package = package
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._loaded: defaultdict[str, set[str]] = defaultdict(set)
        self._peaks: dict[str, int] = {}

    def add(self, message: CaseMessage, seconds: float) -> None:
        if message.engine:
            self._seconds[message.engine.id].append(seconds)
            self._loaded[message.engine.id].update(message.loaded)
            if message.gpu_bytes > self._peaks.get(message.engine.id, 0):
                self._peaks[message.engine.id] = message.gpu_bytes

    def save(self, run: Run) -> None:
        """Only engines that ran all their scenarios say much about the next run."""
        selection, device = run.selection, run.environment.device
        if run.incomplete or selection.scenarios or selection.only or selection.picked:
            return
        # Alone, it would be faster than beside others. `--changed` may start it several times.
        if len(self._seconds) > 1 and not selection.changed:
            seconds = {engine: statistics.mean(each) for engine, each in self._seconds.items()}
            remember_costs("durations", device, seconds)
        # One that went wrong may have stopped short of an import.
        unsure = {case.engine for case in run.cases if case.verdict in ("fail", "error")}
        loaded = {e: files for e, files in self._loaded.items() if files and e not in unsure}
        peaks = {engine: size for engine, size in self._peaks.items() if engine not in unsure}
        if peaks and not selection.modes and (key := peaks_key(device, selection)):
            remember_costs("gpu-bytes", key, peaks)
        if self._package and not selection.modes:
            remember_footprints(device, Path(self._package), loaded)
