"""Applies unified diffs to the text of vLLM's Python files. No file is changed."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cgcheck.core.errors import BadInput
from cgcheck.process.overlay import Sources

_FILE = re.compile(r"\+\+\+ \w+/(\S+)")
_IN_VLLM = re.compile(r"vllm(/\w+)+\.py")
_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")


class Hunk(NamedTuple):
    file: str
    line: int
    old: list[str]
    new: list[str]


def parse_patch(patch: str) -> list[Hunk]:
    lines, file, hunks = iter(patch.removesuffix("\n").split("\n")), "", []
    for line in lines:
        if named := _FILE.match(line):
            file = named[1]
        elif header := _HUNK.match(line):
            if not _IN_VLLM.fullmatch(file):
                raise BadInput(f"it changes {file or 'no file'}, and may change only vllm/**/*.py")
            sizes = int(header[2] or 1), int(header[3] or 1)
            hunks.append(Hunk(file, int(header[1]) - 1, *_sides(lines, *sizes)))
    if not hunks:
        raise BadInput("it is not a unified diff, as `git diff` writes one")
    return hunks


def patched_sources(package: Path, patches: Iterable[str]) -> Sources | None:
    """The new text of each file that changes. None if none does, or some hunk finds no place.

    Two bugs may need the same change, so a hunk that is there already is skipped.
    """
    files: dict[str, list[str]] = {}
    for hunk in (hunk for patch in patches for hunk in parse_patch(patch)):
        lines = files.get(hunk.file) or _lines(package, hunk.file)
        if (at := _place(lines, hunk.old, hunk.line)) is not None:
            files[hunk.file] = [*lines[:at], *hunk.new, *lines[at + len(hunk.old) :]]
        elif _place(lines, hunk.new, hunk.line) is None:
            return None
    return tuple((file, "\n".join(lines)) for file, lines in sorted(files.items())) or None


def is_applied(package: Path, patch: str) -> bool:
    """Whether this vLLM has the patch already."""
    hunks = parse_patch(patch)
    return all(_place(_lines(package, h.file), h.new, h.line) is not None for h in hunks)


def _sides(lines: Iterator[str], old_size: int, new_size: int) -> tuple[list[str], list[str]]:
    old: list[str] = []
    new: list[str] = []
    while len(old) < old_size or len(new) < new_size:
        line = next(lines, "?")
        mark = line[:1] or " "  # Editors strip the space from an empty line.
        if mark not in " -+\\":
            raise BadInput("a hunk has fewer lines than its header says")
        old += [line[1:]] if mark in " -" else []
        new += [line[1:]] if mark in " +" else []
    return old, new


def _lines(package: Path, file: str) -> list[str]:
    path = package.parent / file
    return path.read_text(encoding="utf-8").split("\n") if path.is_file() else []


def _place(lines: list[str], wanted: list[str], near: int) -> int | None:
    """As `patch` does without fuzz: the exact lines, wherever they have moved to."""
    starts = range(len(lines)) if wanted else ()
    found = (
        at for at in starts if lines[at] == wanted[0] and lines[at : at + len(wanted)] == wanted
    )
    return min(found, key=lambda at: abs(at - near), default=None)
