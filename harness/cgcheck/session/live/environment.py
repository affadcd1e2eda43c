"""Turns the plugin on for a command."""

import os
from importlib import metadata
from pathlib import Path

from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.live import Outputs
from cgcheck.core.watching import FOLDER, MOST_OUTPUTS, OUTPUTS, PLUGIN, THOROUGH


def require_the_plugin() -> None:
    if not metadata.entry_points(group="vllm.general_plugins", name=PLUGIN):
        raise BrokenRun("vLLM finds the plugin only once cgcheck is installed; `pip install` it")


def watching(folder: Path, outputs: Outputs) -> dict[str, str]:
    """This process's variables, with those of the plugin.

    Most of vLLM's own are part of the key of its compile cache, which the server is to keep.
    """
    own = {FOLDER: str(folder.resolve()), OUTPUTS: THOROUGH if outputs.thorough else ""}
    own[OUTPUTS] = own[OUTPUTS] or str(outputs.every or "")
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        own["VLLM_PLUGINS"] = ",".join(filter(None, [allowed, PLUGIN]))
    return os.environ | own


def read_outputs(text: str, name: str = OUTPUTS) -> Outputs:
    if not (text := text.strip()) or (text, name) == (THOROUGH, OUTPUTS):
        return Outputs(1, thorough=True) if text else Outputs()
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= MOST_OUTPUTS):
        raise BadInput(f"{name} is {text[:40]!r}, and must be a number from 1 to {MOST_OUTPUTS:,}")
    return Outputs(int(text))
