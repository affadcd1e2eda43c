"""The files of vLLM that each engine has loaded, as kept from one run to the next."""

import contextlib
import functools
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from cgcheck.core.caches import cache_folder
from cgcheck.core.errors import BadInput
from cgcheck.core.files import write_atomically

Footprint = dict[str, int]
"""By its path within the package, each file's `imports_of` at that time."""
_MAY_IMPORT = re.compile(rb"^.*(?:\bimport\b|[\"']vllm\.).*$", re.MULTILINE)


class _File(Struct):
    """Engines have most files in common, so each is spelt once."""

    files: list[tuple[str, int]] = []
    engines: dict[str, list[int]] = {}


@functools.cache
def imports_of(file: Path) -> int:
    """A digest of the lines that may load other files. While it stays, so does a footprint."""
    try:
        return zlib.crc32(b"\n".join(_MAY_IMPORT.findall(file.read_bytes())))
    except OSError:
        return -1


def read_footprints(device: str) -> dict[str, Footprint]:
    """An engine without one is always run, so a file that cannot be read counts as none."""
    try:
        known = msgspec.json.decode(_file(device).read_bytes(), type=_File)
        return {name: dict(known.files[n] for n in own) for name, own in known.engines.items()}
    except (OSError, IndexError, msgspec.DecodeError):
        return {}


def remember_footprints(device: str, package: Path, loaded: Mapping[str, Iterable[str]]) -> None:
    footprints = read_footprints(device) | {
        engine: {name: imports_of(package / name) for name in names}
        for engine, names in loaded.items()
    }
    numbers: dict[tuple[str, int], int] = {}
    engines = {
        engine: [numbers.setdefault(file, len(numbers)) for file in footprint.items()]
        for engine, footprint in footprints.items()
    }
    with contextlib.suppress(BadInput):
        write_atomically(_file(device), msgspec.json.encode(_File(list(numbers), engines)))


def _file(device: str) -> Path:
    return cache_folder() / "footprints" / (re.sub(r"\W+", "-", device.lower()) + ".json")
