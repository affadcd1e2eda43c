"""All that an import of vLLM depends on, so that a kept one is never used once it is stale."""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, all_suffixes
from pathlib import Path
from types import ModuleType

READ_LATER = {"MAX_JOBS", "PWD", "OLDPWD", "SHLVL", "_", "PYTEST_CURRENT_TEST", "PYTEST_VERSION"}
"""These variables differ from run to run, and no import reads them."""
_NANOSECONDS_OF_DOUBT = 10**9
"""File systems round their times."""
_IMPORTABLE = tuple(all_suffixes())
_OF_AN_INSTALLATION = (".pth", ".dist-info", ".egg-info", ".egg-link")


def process_key(purpose: object) -> str:
    """Two processes with one key import alike, and a fork of one may stand in for the other."""
    own = Path("/proc/self")
    os.umask(umask := os.umask(0o077))
    traits = (
        (purpose, sys.executable, sys.flags, sys.path),
        sorted(item for item in os.environ.items() if item[0] not in READ_LATER),
        (os.getuid(), os.getgid(), os.getgroups(), umask, os.nice(0), os.sched_getaffinity(0)),
        # A container or a cluster's job has its own files, GPUs and limits.
        (os.uname(), sorted(map(os.readlink, own.glob("ns/*")))),
        [file.read_bytes() for file in (own / "cgroup", own / "limits") if file.exists()],
    )
    return hashlib.sha256(repr(traits).encode()).hexdigest()[:24]


class ImportedFiles:
    """The files that this process has imported or mapped, and the folders that it has searched."""

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._began = time.time_ns() - _NANOSECONDS_OF_DOUBT
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._listings: dict[str, list[str]] = {}

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Also notes a module whose import fails, which `sys.modules` does not keep."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.has_location and spec.origin:
            self._found.add(spec.origin)
        return spec

    def remember(self) -> bool:
        """False if a file was saved during the import, which may have read its older text."""
        # A lazy module would import more if it were asked for an attribute.
        modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType)
        loaded = (vars(module).get("__file__") for module in modules)
        rows = (row.split(maxsplit=5) for row in Path("/proc/self/maps").read_bytes().splitlines())
        libraries = (os.fsdecode(row[-1]) for row in rows if b".so" in row[-1])
        self._listings = {folder: _listing(folder) for folder in {*sys.path_importer_cache}}
        installed = (
            f"{folder}/{name}"
            for folder, names in self._listings.items()
            for name in names
            if name.endswith(_OF_AN_INSTALLATION)
        )
        files = {*self._found, *filter(None, loaded), *libraries, *installed}
        self._stamps = {file: _stamp(file) for file in files}
        return all(changed < self._began for _, changed in filter(None, self._stamps.values()))

    def are_unchanged(self) -> bool:
        """A new module may hide an imported one, or be one that the import has done without."""
        return all(_stamp(file) == stamp for file, stamp in self._stamps.items()) and all(
            _listing(folder) == names for folder, names in self._listings.items()
        )


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _listing(folder: str) -> list[str]:
    """Leaves out what an import ignores, such as an editor's backups."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(
        name
        for name in names
        if (name.isidentifier() and name != "__pycache__")
        or (name.endswith((*_IMPORTABLE, *_OF_AN_INSTALLATION)) and not name.startswith("."))
    )
