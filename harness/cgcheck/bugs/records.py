"""Reads cgcheck's own records: bugs/NAME/bug.toml, and the fix.patch beside it."""

import re
from pathlib import Path
from typing import Any

from msgspec import Struct

from cgcheck.core.files import read_text, read_toml
from cgcheck.core.known import KnownBug, Trigger
from cgcheck.planning.matrix import shipped_folder

BUGS = shipped_folder("bugs")
RECORD, PATCH = "bug.toml", "fix.patch"
_WORKAROUND = re.compile(r"^## Workaround$(.*?)(?=^## |\Z)", re.MULTILINE | re.DOTALL)
_MARKUP = re.compile(r"`|\[([^]]*)\]\([^)]*\)")


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    effect: str
    graph_bug: bool
    """It cannot happen without CUDA graphs."""
    takes: str
    """What a line needs beyond `vllm serve MODEL` on Hopper to meet it, or "nothing"."""
    reason: str
    first: str
    """The oldest release in which it was seen."""
    confirmed: str
    """The newest."""
    fixed: str = ""
    seen_on: tuple[str, ...] = ()
    link: str = ""
    upstream: str = ""
    """Reports of it or of its like, in Markdown."""
    reached: str = ""
    """Whether vLLM's own scheduler gets there."""
    intermittent: bool = False
    """Chance decides which cases show it, as with a race."""
    workaround: dict[str, Any] = {}
    trigger: tuple[Trigger, ...] = ()


def read_records() -> dict[Path, Record]:
    """By folder."""
    return {file.parent: read_toml(file, Record, 0) for file in sorted(BUGS.glob(f"*/{RECORD}"))}


def built_in_bugs() -> tuple[KnownBug, ...]:
    return tuple(_bug(folder, record) for folder, record in read_records().items())


def _bug(folder: Path, record: Record) -> KnownBug:
    shared = set(Record.__struct_fields__) & set(KnownBug.__struct_fields__)
    patch = read_text(folder / PATCH) if (folder / PATCH).exists() else ""
    keys = {key: getattr(record, key) for key in shared}
    return KnownBug(name=folder.name, triggers=record.trigger, patch=patch, **keys)


def intermittent_bugs() -> set[str]:
    return {folder.name for folder, record in read_records().items() if record.intermittent}


def workarounds() -> dict[str, str]:
    """By bug, the section of that name in its page, as plain text."""
    pages = {file.parent.name: read_text(file) for file in BUGS.glob("*/README.md")}
    found = {name: _WORKAROUND.search(page) for name, page in pages.items()}
    plain = {name: _MARKUP.sub(r"\1", section[1]) for name, section in found.items() if section}
    return {name: " ".join(text.split()) for name, text in plain.items()}
