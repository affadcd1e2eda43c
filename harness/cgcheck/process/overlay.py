"""Has a child import some modules from copies, so that a patch touches no installed file."""

import importlib.machinery
import importlib.util
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

Sources = tuple[tuple[str, str], ...]
"""Python files by their paths from the folder above their package, each with its text."""
Overlay = Mapping[str, Path]
"""By module, the file to import it from."""


def write_overlay(launcher: Path, sources: Sources) -> Overlay:
    """The copies are real files, as Triton and tracebacks read a function's source from disk."""
    folder, overlay = Path(tempfile.mkdtemp(prefix="patched-", dir=launcher)), {}
    for name, text in sources:
        (copy := folder / name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, encoding="utf-8")
        overlay[name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")] = copy
    return overlay


def install_overlay(overlay: Overlay) -> None:
    """None of its modules may have been imported yet."""
    if overlay:
        sys.meta_path.insert(0, _Finder(overlay))


class _Finder:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._overlay:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        original = next(filter(None, others), None)
        # A package keeps its own folder for the modules in it.
        within = original.submodule_search_locations if original else None
        return importlib.util.spec_from_file_location(
            name, self._overlay[name], submodule_search_locations=within
        )
