"""Runs a case again on a patched copy of vLLM."""

import functools
from collections.abc import Callable

from cgcheck.core.evidence import Evidence
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.process.engine_slot import EngineSlot
from cgcheck.process.overlay import Sources

RunPatched = Callable[[Sources], Evidence]
"""Runs one case on a vLLM in which these files have this text."""


def patched_runs(slot: EngineSlot, case: PlannedCase) -> RunPatched:
    """The case runs once for each set of patches, however often it is judged."""
    return functools.cache(functools.partial(slot.run_patched, case.engine, case.scenario))
