"""Where vLLM and the plugins come from, and which of vLLM's files this process has loaded."""

import json
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

import vllm

from cgcheck.core.git import commit_of

PACKAGE = Path(str(vllm.__file__)).resolve().parent
_told: set[str] = set()


def newly_loaded() -> tuple[str, ...]:
    """Since the last call, by their paths within the package."""
    new = sys.modules.keys() - _told if len(sys.modules) != len(_told) else set()
    _told.update(new)
    names = (name for name in new if name.partition(".")[0] == "vllm")
    files = (getattr(sys.modules[name].__spec__, "origin", None) for name in names)
    folder = f"{Path(str(vllm.__file__)).parent}/"
    sources = (file for file in files if file and file.endswith(".py"))
    return tuple(file.removeprefix(folder) for file in sources if file.startswith(folder))


def vllm_commit() -> str:
    """That of its checkout, or else the one that its wheel was built from."""
    built_from = getattr(sys.modules.get("vllm._version"), "__commit_id__", None) or ""
    return commit_of(PACKAGE / "__init__.py") or str(built_from).removeprefix("g")


def plugin_commits() -> str:
    """Of those that have been loaded. One that no checkout is known of has its version."""
    found = {}
    for plugin in metadata.entry_points(group="vllm.general_plugins"):
        module, package = sys.modules.get(plugin.module), plugin.dist
        if module and package and package.name not in ("vllm", "cgcheck"):
            own = commit_of(Path(module.__file__)) if module.__file__ else ""
            found[package.name] = own or _installed_from(package) or package.version
    return ", ".join(f"{name} {commit}" for name, commit in sorted(found.items()))


def _installed_from(package: metadata.Distribution) -> str:
    """pip notes the repository or the folder, whose checkout may have moved on since."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if "dir_info" in origin:
        folder = Path(unquote(urlparse(origin["url"]).path))
        return commit_of(folder / "pyproject.toml") or commit_of(folder / "setup.py")
    return str(origin.get("vcs_info", {}).get("commit_id", ""))
