"""A server of NVIDIA's Multi-Process Service, private to a run, through which engines share a GPU.

Without one, the GPU runs one process at a time. No setting of the GPU is changed.
"""

import contextlib
import fcntl
import itertools
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from cgcheck.process.mps_keeper import CONTROL, SERVING
from cgcheck.process.python import python_calling

_ENDED, _REPEATED, _USERS = "ended", "repeated", "users"
_UNUSABLE = "no-mps"
_KEEPER = "cgcheck.process.mps_keeper.main"


class Server:
    """All workers of a run see the same state, which is kept in files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def serves(self) -> bool:
        return (self.folder / SERVING).exists()

    def end(self) -> bool:
        """Says whether this call was the first."""
        with contextlib.suppress(FileNotFoundError):
            (self.folder / SERVING).rename(self.folder / _ENDED)
            return True
        return False

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return self._locked(fcntl.LOCK_SH)

    def note_a_repeat(self) -> None:
        """One of its engines has stopped without it, too."""
        (self.folder / _REPEATED).touch()

    def has_a_repeat(self) -> bool:
        """Waits until it is no longer in use."""
        with self._locked(fcntl.LOCK_EX):
            return (self.folder / _REPEATED).exists()

    @contextlib.contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        with (self.folder / _USERS).open("a") as file:
            fcntl.flock(file, how)
            yield


def is_available() -> bool:
    return bool(shutil.which(CONTROL))


def server_for(launcher: Path, uuid: str, private: bool = False) -> Server | None:
    """Starts one if the GPU's last has ended. None if that does not work here."""
    if (launcher / _UNUSABLE).exists():
        return None
    name = f"mps-{secrets.token_hex(4) if private else uuid[-8:]}"
    with FileLock(launcher / f"{name}.lock"):
        folders = (launcher / f"{name}-{number}" for number in itertools.count())
        folder = next(each for each in folders if not (each / _ENDED).exists())
        if not folder.exists():
            folder.mkdir()
            with (folder / "keeper.log").open("w") as log:
                subprocess.run(
                    python_calling(_KEEPER, str(folder), uuid),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            if not Server(folder).serves:
                (launcher / _UNUSABLE).touch()
    return server if (server := Server(folder)).serves else None
