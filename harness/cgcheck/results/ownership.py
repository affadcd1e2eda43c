"""Tells the files that cgcheck has written into a results folder from everyone else's."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, get_args

import msgspec
from msgspec import Struct

from cgcheck.core.errors import BadInput
from cgcheck.core.files import MAX_JSON_BYTES, read_text
from cgcheck.core.spec import GraphConfig
from cgcheck.results.run import read_run
from cgcheck.results.stale import FILE_NAME, SET_ASIDE, STALE
from cgcheck.scenarios.file import read_scenarios, scenario_file
from cgcheck.scenarios.scenario import Scenario

LOCK, POINTERS, LOGS, WORKERS = ".cgcheck-lock", "pointers.jsonl", "engine-logs", "workers"
_RELEASED_LOCK = ".lock"
_RELEASED_STEPS = {"the first finding", "the last steps"}
_FIRST_POINTER = re.compile(rb'\{"case":".*","step":".*","layer":".*","field":"')
_STAMP = "# The next run into this folder replaces this file, unless it has been edited. "


class Kind(NamedTuple):
    """Files that cgcheck writes under names of one pattern."""

    folder: str
    """Within the results folder."""
    names: str
    has_our_content: Callable[[Path], bool]

    def files(self, results: Path) -> list[Path]:
        """All under such names, whoever has written them."""
        found = results.glob(f"{self.folder}/*" if self.folder else "*")
        start = results / self.folder.removesuffix("/*")
        named = (f for f in found if re.fullmatch(self.names, str(f.relative_to(start)), re.I))
        return sorted(named)

    def is_ours(self, file: Path) -> bool:
        with contextlib.suppress(OSError, BadInput, msgspec.DecodeError):
            return file.is_file() and self.has_our_content(file)
        return False

    def ours(self, results: Path) -> Iterator[Path]:
        return filter(self.is_ours, self.files(results))


class _Device(Struct):
    device: str


class _Outline(Struct):
    """What every results.json has. Reading no more than that takes milliseconds."""

    format: int
    environment: _Device
    cases: list[msgspec.Raw]


def stamped(name: str, scenarios: Iterable[Scenario]) -> bytes:
    """A scenario file whose first line shows whether anyone has edited or renamed it since."""
    text = scenario_file(scenarios)
    return (_stamp(name, text) + text).encode()


def _stamp(name: str, text: str) -> str:
    return f"{_STAMP}{hashlib.sha256((name + text).encode()).hexdigest()[:8]}\n"


def _is_results(file: Path) -> bool:
    small = file.stat().st_size <= MAX_JSON_BYTES
    return small and bool(msgspec.json.decode(file.read_bytes(), type=_Outline))


def _has_been_ours(folder: Path) -> bool:
    """Decides about the files whose content could be anyone's."""
    locked = (folder / LOCK).exists() or (folder / _RELEASED_LOCK).is_file()
    return locked or RESULTS.is_ours(folder / FILE_NAME)


def _is_pointers(file: Path) -> bool:
    with file.open("rb") as lines:
        first = lines.readline(1 << 16)
    return bool(_FIRST_POINTER.match(first)) if first else _has_been_ours(file.parent)


def _is_unedited(file: Path) -> bool:
    text = read_text(file)
    if text.startswith(_STAMP):
        return text.startswith(_stamp(file.name, text.partition("\n")[2]))
    # Earlier releases wrote no stamp. Their file has this very spelling, and fits their results.
    scenarios, run = read_scenarios(file), read_run(file.with_name(FILE_NAME))
    failed = {case.id.rpartition("/")[2] for case in run.cases if case.verdict == "fail"}
    if file.name.startswith("steps"):
        fits = _RELEASED_STEPS.issuperset(scenario.name for scenario in scenarios)
    else:
        fits = run.selection.command == "diagnose" and failed == {s.slug for s in scenarios}
    return fits and text == scenario_file(scenarios)


RESULTS = Kind("", f"{re.escape(FILE_NAME)}|{re.escape(SET_ASIDE)}", _is_results)
STALE_MARK = Kind("", re.escape(STALE), lambda file: _has_been_ours(file.parent))
ADDRESSES = Kind("", re.escape(POINTERS), _is_pointers)
ENGINE_LOGS = Kind(
    LOGS,
    rf".+\..+\.({'|'.join(get_args(GraphConfig))})\.log",
    lambda file: _has_been_ours(file.parent.parent),
)
FAILING = Kind("", r"failing(-\d+)?\.toml", _is_unedited)
STEPS = Kind("", r"steps(-rank\d+)?\.toml", _is_unedited)
WORKER_RESULTS = Kind(f"{WORKERS}/*", rf".*-\d+-[0-9a-f]{{6}}/{re.escape(FILE_NAME)}", _is_results)
