"""Reads the known bugs that a run's options name: cgcheck's records, and the user's files."""

import argparse
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from cgcheck.bugs.patches import parse_patch
from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.errors import BadInput, choose
from cgcheck.core.files import converted, read_text, read_toml
from cgcheck.core.finding import KINDS
from cgcheck.core.known import Bounds, KnownBug, Trigger
from cgcheck.core.secrets import masked
from cgcheck.planning.options import RunOptions
from cgcheck.results import migrations

FORMAT = 1
MAX_ENTRIES = 1000


class Entry(Trigger, frozen=True, kw_only=True):
    """A `[[known]]` table: a trigger that stands for a whole bug."""

    reason: str
    link: str = ""
    vllm: str = ""
    patch: str = ""
    """A file, from the folder of the entry's own."""


class _File(Struct, forbid_unknown_fields=True):
    format: int = FORMAT
    known: list[dict[str, Any]] = []


def with_known_bugs(options: RunOptions, given: argparse.Namespace) -> RunOptions:
    files = tuple(dict.fromkeys(map(str, filter(None, given.known_failures))))
    own = [bug for file in files for bug in read_known(Path(file).expanduser())]
    built_in = () if given.no_known_failures else built_in_bugs()
    return replace(options, known=(*own, *built_in), known_files=files, built_in=bool(built_in))


def read_known(path: Path) -> tuple[KnownBug, ...]:
    tables = read_toml(path, _File, FORMAT).known
    if len(tables) > MAX_ENTRIES:
        raise BadInput(f"{path}: has {len(tables)} entries, and the limit is {MAX_ENTRIES}")
    bugs = []
    for number, table in enumerate(tables, 1):
        name = f"entry {number} of {path.name}"
        try:
            released = migrations.is_released_entry(table)
            bug = migrations.known_bug(name, table) if released else _bug(name, table, path.parent)
            bugs.append(_checked(bug))
        except (BadInput, msgspec.ValidationError) as error:
            raise BadInput(f"{path}: known failure {number}: {error}") from None
    return tuple(bugs)


def _bug(name: str, table: dict[str, Any], folder: Path) -> KnownBug:
    entry = converted(table, Entry)
    patch = read_text(folder / entry.patch) if entry.patch else ""
    try:
        if entry.patch:
            parse_patch(patch)
    except BadInput as error:
        raise BadInput(f"the patch {entry.patch}: {error}") from None
    trigger = Trigger(*(getattr(entry, key) for key in Trigger.__struct_fields__))
    trigger = replace(trigger, findings=tuple(map(_pattern, entry.findings)))
    return KnownBug(name, entry.reason, (trigger,), entry.link, patch, entry.vllm)


def _pattern(given: str) -> str:
    kind, colon, detail = " ".join(given.split()).partition(":")
    return choose("kind in `findings`:", kind, KINDS) + colon + detail


def _checked(bug: KnownBug) -> KnownBug:
    reason, link = masked(bug.reason.strip()), masked(bug.link.strip())
    bug = replace(bug, reason=reason, link=link, vllm=bug.vllm.strip())
    if not bug.reason:
        raise BadInput("`reason` is empty")
    if not re.fullmatch(r"(https?://\S+)?", bug.link, re.IGNORECASE):
        raise BadInput(f"`link` is {bug.link!r}, and must be the http(s) address of a report")
    for trigger in bug.triggers:
        _check_trigger(trigger)
    if not _is_range(bug.vllm):
        raise BadInput(f"`vllm` is {bug.vllm!r}, and must be a range of versions such as '>=0.36'")
    return bug


def _check_trigger(trigger: Trigger) -> None:
    if not trigger.findings:
        raise BadInput("`findings` is empty")
    if (gpus := trigger.capability) and not _is_range(gpus):
        raise BadInput(f"`capability` is {gpus!r}, and must be a range such as '>=9,<10'")
    for key in ("needs", "step", "request"):
        _check_filter(getattr(trigger, key), key)


def _check_filter(value: object, place: str) -> None:
    if isinstance(value, Bounds) and None not in (value.min, value.max):
        if (value.min or 0) > (value.max or 0):
            raise BadInput(f"`{place}` has a `min` above its `max`")
    elif isinstance(value, Struct):
        if value == type(value)():
            raise BadInput(f"`{place}` needs one of {', '.join(value.__struct_fields__)}")
        for key, inner in asdict(value).items():
            _check_filter(inner, f"{place}.{key}")
    elif isinstance(value, tuple):
        for item in value:
            _check_filter(item, place)


def _is_range(text: str) -> bool:
    try:
        return bool(SpecifierSet(text))
    except InvalidSpecifier:
        return False
