"""Keeps tokens, keys and passwords out of all that cgcheck prints or saves.

Where options enter, `hidden` puts a placeholder such as `${CGCHECK_SECRET_HF_TOKEN}` in each
secret's place, and the rest of cgcheck sees only that. `revealed` puts the values back for vLLM.
What vLLM says in return, in logs and exceptions, passes through `masked`.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from cgcheck.core.secret_patterns import is_secret, names_a_secret, plain_name, secrets_in

_T = TypeVar("_T")
_Change = Callable[[Any, str], Any]
_PREFIX, _MASK = "CGCHECK_SECRET_", "***"
PLACEHOLDER = re.compile(rf"\$\{{({_PREFIX}\w+)(?::\?)?\}}")
_ASSIGNMENT = re.compile(r"(\s*(?:--engine-arg=\s*)?([\w.+-]+)\s*=\s*)(.*)", re.DOTALL)
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
_SHORTEST, _LONGEST_WORD, _FRAGMENT = 4, 7, 12
_values: dict[str, str] = {}
"""By the name of its placeholder, each secret that has entered this process."""
_names: dict[tuple[str, str], str] = {}


def hidden(value: _T, name: str = "") -> _T:
    """`value` with placeholders for its secrets. It is an option, or a table or list of options."""
    return cast(_T, _mapped(value, name, _hide))


def hidden_words(words: Iterable[str]) -> list[str]:
    """The same for a command line, where a flag names the value that follows it."""
    found, flag = [], ""
    for word in words:
        if is_flag := _FLAG.fullmatch(word):
            flag = word.partition("=")[0]
        found.append(hidden(word, "" if is_flag else flag))
        if word != flag and not flag.startswith("--api"):  # Only --api-key takes several values.
            flag = ""
    return found


def revealed(value: _T) -> _T:
    """A placeholder that this process has not made stands for the variable of its name."""
    values = secret_variables()

    def reveal(leaf: Any, _: str) -> Any:
        if not isinstance(leaf, str):
            return leaf
        return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), leaf)

    return cast(_T, _mapped(value, "", reveal))


def masked(text: str) -> str:
    """Free text without what looks like a secret, and without any that this process knows."""
    if not text:
        return text
    known = _pattern_of(frozenset([*_values.values(), *_of_the_environment()]))
    return _replaced(known.sub(_MASK, text), lambda value, name: _MASK)


def message_of(error: BaseException) -> str:
    """Masked before anyone cuts it short, since half a secret is harder to recognise."""
    return masked(str(error))


def secret_variables() -> dict[str, str]:
    """All that another process needs to reveal and to mask what this one has hidden."""
    return {name: os.environ[name] for name in os.environ if name.startswith(_PREFIX)} | _values


def adopt_secrets(variables: Mapping[str, str]) -> None:
    _values.update(variables)


def shell_word(word: str) -> str:
    """Quotes it so that a shell fills its placeholders in, and stops if a variable is not set."""
    parts = enumerate(PLACEHOLDER.split(word))
    return "".join(f'"${{{p}:?}}"' if n % 2 else shlex.quote(p) for n, p in parts if p) or "''"


def _mapped(value: Any, name: str, change: _Change) -> Any:
    """Changes each leaf, also inside `NAME=VALUE` and JSON. A secret's name holds for all below."""
    secret = names_a_secret(name)
    if isinstance(value, dict):
        return {k: _mapped(v, name if secret else str(k), change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mapped(item, name, change) for item in value)
    if not isinstance(value, str):
        return change(value, name)
    head = ""
    if not secret and (assignment := _ASSIGNMENT.fullmatch(value)):
        head, name, value = assignment.groups()
    if value.lstrip().startswith(("{", "[", '"')):
        with contextlib.suppress(ValueError, RecursionError):
            changed = _mapped(parsed := json.loads(value), name, change)
            return head + (value if changed == parsed else json.dumps(changed))
    return head + change(value, name)


def _hide(leaf: Any, name: str) -> Any:
    if type(leaf) is int and len(str(leaf)) >= _SHORTEST and is_secret(name, str(leaf)):
        return _placeholder(str(leaf), name)
    if not isinstance(leaf, str):
        return leaf
    if is_secret(name, leaf) and not PLACEHOLDER.search(leaf):
        return _placeholder(leaf, name)
    return _replaced(leaf, _placeholder)


def _placeholder(value: str, name: str) -> str:
    """Named after the option and never after the value, so engine ids say nothing of a secret."""
    stem = _PREFIX + plain_name(name).upper()
    if _values.get(variable := _names.get((stem, value), "")) != value:
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(len(_values) + 1)))
        variable = next(n for n in names if _values.get(n, os.environ.get(n, value)) == value)
        _names[stem, value], _values[variable] = variable, value
    return f"${{{variable}}}"


def _replaced(text: str, stand_in: Callable[[str, str], str]) -> str:
    parts, end = [], 0
    for span in secrets_in(text):
        if not PLACEHOLDER.search(value := text[span.start : span.end]):
            parts += [text[end : span.start], stand_in(value, span.name)]
            end = span.end
    return "".join([*parts, text[end:]])


def _of_the_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if name.startswith(_PREFIX) or (is_secret(name, value) and not os.path.isabs(value)):
            yield value
        elif "://" in value:
            yield from (value[span.start : span.end] for span in secrets_in(value))


@functools.lru_cache(1)
def _pattern_of(secrets: frozenset[str]) -> re.Pattern[str]:
    """Finds them as programs print them: escaped, or cut short at either end."""
    forms = {form for secret in secrets for form in _spellings(secret) if len(form) >= _SHORTEST}
    wholes, fragments = [], []
    for form in sorted(forms, key=len, reverse=True):
        whole, head, tail = map(re.escape, (form, form[:_FRAGMENT], form[-_FRAGMENT:]))
        alone = rf"(?<![A-Za-z\d]){whole}(?![A-Za-z\d])"
        wholes.append(whole if len(form) > _LONGEST_WORD else alone)
        if len(form) > _FRAGMENT:
            fragments += [rf"""{head}[^\s"']*""", rf"""\.\.\.[^\s"']{{0,100}}?{tail}"""]
    return re.compile("|".join([PLACEHOLDER.pattern, *wholes, *fragments]))


def _spellings(secret: str) -> set[str]:
    in_a_url = urllib.parse.quote(secret, safe="", errors="replace"), urllib.parse.unquote(secret)
    return {secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1], *in_a_url}
