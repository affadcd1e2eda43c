"""Splits and expands shell words, as far as that takes no program."""

import codecs
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cgcheck.core.secrets import PLACEHOLDER, masked, shell_word

_EXPANSION = r"\$(?P<name>[A-Za-z_]\w*|[\d@*])|\$\{(?P<braced>(?:[^{}]|\{[^{}]*\})*)\}"
_PROGRAM = r"(?P<program>\$\((?:[^()]|\([^()]*\))*\)?|`[^`]*`)"
_IN_QUOTES = re.compile(rf'{_EXPANSION}|{_PROGRAM}|\\(?P<escaped>[$`"\\\n])|.', re.DOTALL)
_OUTSIDE = re.compile(
    rf"{_EXPANSION}|{_PROGRAM}|\\(?P<escaped>.)|'(?P<single>[^']*)'"
    r"|\$'(?P<ansi>(?:[^'\\]|\\.)*)'|(?P<blank>[ \t\n]+)|.",
    re.DOTALL,
)
_BRACED = re.compile(r"(\w+|[@*])(\[[@*]\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
UNKNOWN = re.compile("\0([^\0]*)\0")
"""Stands in a value for what only running the script would tell, with the reason."""
Values = Mapping[str, Sequence[str]]
"""A shell's variables. Only an array has more than one value."""


class Word(NamedTuple):
    source: str
    values: list[str]


def unknown(why: str) -> str:
    return f"\0{why}\0"


def words_of(text: str, variables: Values, split: bool = True) -> Iterator[Word]:
    start, place, quoted = 0, 0, False
    values: list[str | None] = [None]  # None until something is added, if only a pair of quotes.
    while True:
        token = (_IN_QUOTES if quoted else _OUTSIDE).match(text, place)
        if not token or token.lastgroup == "blank":
            if found := [value for value in values if value is not None]:
                yield _word(text[start:place].strip("\\\n"), found)
            if not token:
                return
            values, start = [None], token.end()
        elif token[0] == '"':
            quoted = not quoted
            # An empty array gives no word, even in quotes.
            if not (quoted or text[start:place].endswith(("[@]}", "$@", "{@}"))):
                values[-1] = values[-1] or ""
        elif token[0] != "\\\n":
            parts = _parts(token, split and not quoted, variables)
            if parts and parts[0] is not None:
                values[-1] = (values[-1] or "") + parts[0]
            values += parts[1:]
        place = token.end()


def value_of(text: str, variables: Values) -> str:
    """Of an assignment, which is not split."""
    return " ".join(value for word in words_of(text, variables, False) for value in word.values)


def quoted_word(word: str) -> str:
    """An assignment stays one."""
    found = ASSIGNMENT.fullmatch(word)
    return f"{found[1]}={shell_word(found[2])}" if found else shell_word(word)


def _word(source: str, values: list[str]) -> Word:
    at_home = source.startswith("~")
    return Word(source, [os.path.expanduser(values[0]), *values[1:]] if at_home else values)


def _parts(token: re.Match[str], split: bool, variables: Values) -> Sequence[str | None]:
    """Each but the first begins a new word."""
    kind = token.lastgroup
    if kind == "program":
        return [unknown("the output of a command, which cgcheck does not run")]
    if kind == "ansi":
        return [codecs.decode(token[kind].encode("raw_unicode_escape"), "unicode_escape", "ignore")]
    if kind not in ("name", "braced"):
        return [token[kind or 0]]
    return expanded(token[0], token[kind], variables, split)


def expanded(source: str, inside: str, variables: Values, split: bool) -> Sequence[str | None]:
    """`inside` is what follows the dollar sign, without braces."""
    if secret := PLACEHOLDER.fullmatch(source):
        return [f"${{{secret[1]}}}"]
    if not (found := _BRACED.fullmatch(inside)):
        return [unknown(f"{masked(source)}, which cgcheck does not work out")]
    name, whole, operator, other = found.groups("")
    values = variables.get(name, () if name in "@*" else None)
    is_set = values is not None and (any(values) or not operator.startswith(":"))
    if operator.endswith("+" if is_set else ("-", "=")):
        words = [value for word in words_of(other, variables, split) for value in word.values]
        return words if split else [" ".join(words)]
    if operator.endswith("+"):
        return []
    if values is None or not is_set:
        return [unknown(f"${name}, which is not set; set it for cgcheck too")]
    values = values if whole or name in "@*" else values[:1]
    if not split or UNKNOWN.search(" ".join(values)):
        return values
    return [part or None for part in re.split(r"[ \t\n]+", " ".join(values))]
