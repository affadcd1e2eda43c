"""Parses TOML and JSON text within bounds, and shows where it is wrong."""

import json
import re
import tomllib
import unicodedata
from typing import Any

from cgcheck.core.errors import BadInput
from cgcheck.core.text import printable

MOST_DEPTH = 32
_TOO_DEEP = f"nested too deeply; the limit is {MOST_DEPTH} levels"
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^"\\]|"(?!""))*+"{0,5}|"(?:\\.|[^"\\\n])*+"?|\#[^\n]*+|'''
    r"'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"\.(?:[ \t]*+[\w-]++[ \t]*+\.){{{MOST_DEPTH}}}")
_PLACE = re.compile(r" \(at (?:line (\d+), column (\d+)|end of document)\)$")
"""Before Python 3.14, tomllib's errors have it only in their text."""
_LFS = "version https://git-lfs."
_AROUND = 40


def parse_toml(text: str) -> dict[str, Any]:
    """tomllib takes quadratic time and memory for the parts of a dotted key."""
    if _LONG_KEY.search(_STRING_OR_COMMENT.sub("s", text)):
        raise BadInput(f"a key is {_TOO_DEEP}")
    level: list[Any] = [data := tomllib.loads(text)]
    for _ in range(MOST_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
    if level:
        raise BadInput(_TOO_DEEP)
    return data


def where_wrong(text: str, error: ValueError) -> str:
    """The cause, and the line with a mark under the character at fault."""
    if text.startswith(_LFS):
        return "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    if isinstance(error, json.JSONDecodeError):
        cause, line, column = error.msg, error.lineno, error.colno
        ended = not text[error.pos :].strip() or cause.startswith("Unterminated")
    elif found := _PLACE.search(str(error)):
        cause, ended = str(error)[: found.start()], not found[1]
        line, column = int(found[1] or text.rstrip().count("\n") + 1), int(found[2] or 0)
    else:
        return str(error)
    if not text.strip():
        return "it is empty"
    own = text.split("\n", line)[line - 1]
    at = column - 1 if column else len(own)
    before, rest = own[max(0, at - _AROUND) : at], own[at : at + _AROUND]
    lead = printable(("..." if at > _AROUND else "") + before.replace("\t", " "))
    name = ""
    if rest and not rest[0].isascii():
        name = f" U+{ord(rest[0]):04X} {unicodedata.name(rest[0], '')}".rstrip()
    cause = cause.removesuffix(" starting at").removesuffix(" at") + (
        "; is it cut short?" if ended else ""
    )
    shown = f"  {lead}{printable(rest)}\n  {' ' * len(lead)}^{name}"
    return f"line {line}, column {at + 1}: {cause}\n{shown}"
