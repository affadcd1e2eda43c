"""The check before any engine starts, which names all of vLLM's internals that have moved."""

import functools
from importlib import metadata

from cgcheck.engine.hooks import reads, table
from cgcheck.engine.hooks.hook import Hook
from cgcheck.engine.hooks.lookup import exists, unmet

HOOKS = {name: hook for name, hook in vars(table).items() if isinstance(hook, Hook)}


def missing_internals(driven: bool, rerun: bool = False) -> str:
    """Names all that this vLLM lacks for observing an engine, and perhaps to drive or rerun it."""
    needs = ("observing", "driving") if driven else ("observing",)
    tables = [reads.OBSERVED, reads.CURRENT if is_current() else {}]
    tables += [reads.DRIVEN if driven else {}, reads.RERUN if rerun else {}]
    gaps = [gap for hook in HOOKS.values() if hook.needed_for in needs for gap in hook.gaps()]
    if not (gaps := [*gaps, *(gap for names in tables for gap in unmet(names))]):
        return ""
    version, listed = metadata.version("vllm"), ", ".join(dict.fromkeys(gaps))
    return f"vLLM {version} lacks what cgcheck relies on: {listed}"


@functools.cache
def is_current() -> bool:
    """Whether this vLLM has the internals of 0.35 and later, whatever its version number says."""
    return any(exists(*marker) for marker in reads.ONLY_IN_CURRENT)
