"""Run-time patches of real vLLM, loaded as a vLLM plugin when this folder is on PYTHONPATH.

PLANTED_FAULT names the patch, or several with `+`. `@FILE` reads the name from
a file as each engine starts.
"""

import functools
import os
from pathlib import Path

from . import (  # noqa: F401
    builders,
    defaults,
    drafters,
    families,
    harmless,
    images,
    kinds,
    launches,
    live,
    memory,
    one_batch,
    ranks,
    rare,
    runner,
    second,
    secrets,
    serving,
    special,
    stale,
    unrepeatable,
)
from .catalogue import PATCHES


@functools.cache
def plant():
    name = os.environ.get("PLANTED_FAULT", "")
    if name.startswith("@"):
        name = Path(name[1:]).read_text()
    for each in filter(None, name.split("+")):
        PATCHES[each]()
