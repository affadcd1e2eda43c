"""What a secret looks like: by its name, by its place in a URL, or by its own form."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

_SECRET_NAME = re.compile(
    r"\w*(token|secret|password|passwd|passphrase|credentials?|authorization|connection_string)"
    r"|\w*(api|access|secret|private|account|auth|license|master|encryption|signing|app|client"
    r"|service|storage|subscription|shared|ssl|tls)_?keys?(_id)?"
    r"|(\w+_)?(auth|cookie|signature|sig)"
    r"|api_?|api_ke?|hf_t(o|ok|oke)?"  # vLLM's parser takes any prefix of a flag.
)
_SECRET_VARIABLE = re.compile(r"[A-Z\d_]+_(KEY|PASS|PWD)")
_OF_A_MODEL = re.compile(
    r"(\w+_)?(bos|eos|pad|unk|sep|cls|mask|image|video|audio|start|end|special|per|new|next|first"
    r"|last|single)_token"
)
_NO_SECRET = re.compile(r"|true|false|none|null|\*+|<[^\s]*>|\[[A-Z]+\]|\$\{\w+(:\?)?\}", re.I)
_ALSO_PROSE = ("token", "signature", "auth", "sig", "api", "secret")
"""A sentence may have one of these before a colon."""
_LONGEST_NAME, _LONGER_THAN_A_WORD = 100, 16

_NAMED = re.compile(
    r"""(?<![\w./-])(?:(?P<name>[\w.-]++)(?P<quote>\\?["'])?[ \t]*+(?P<sign>[=:])[ \t]*+"""
    r"""|(?P<flag>--[\w.-]++)[ \t]++(?!-))"""
)
_VALUE = re.compile(
    r"""\\?(?P<quote>["'])(?P<quoted>(?:\\.|[^\\\n])*?)(?:\\?(?P=quote)|$)"""
    r"""|\[(?P<list>[^\]\n]*+)"""
    r"""|(?:(?:Bearer|Basic)\ )?(?P<bare>(?:\$\{\w+(?::\?)?\}|[^\s,;&"'`)}{\]])++)""",
    re.MULTILINE,
)
_URL = re.compile(r"""://((?:(?!://)[^\s"])++)""")
_USER = re.compile(r"([^/:@]*+)(?::(?!\d+[/?#])([^@]*+(?:@[^/@]*+(?=@))*+))?@")
"""People leave `@` and `/` in a password unescaped. Digits before a `/` are a port."""
_BY_ITS_FORM = re.compile(r"\b(?P<hf_token>hf_[A-Za-z\d]{30,})|Bearer (?P<token>[\w.~+/=-]{8,})")


class Span(NamedTuple):
    start: int
    end: int
    name: str


@functools.lru_cache(4096)
def names_a_secret(name: str) -> bool:
    """`name` is an option, a flag, a variable or a header, in any spelling."""
    plain = plain_name(name[-_LONGEST_NAME:])
    by_words = _SECRET_NAME.fullmatch(plain) and not _OF_A_MODEL.fullmatch(plain)
    return bool(by_words or _SECRET_VARIABLE.fullmatch(name[-_LONGEST_NAME:]))


def plain_name(name: str) -> str:
    """`--config.apiKey` gives `api_key`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2])
    return re.sub(r"[^a-z\d]+", "_", words.lower()).lstrip("_")


def is_secret(name: str, value: str) -> bool:
    """A switch is none, and neither is a token of a model's vocabulary."""
    token_id = name.lower().endswith("token") and value.isdigit() and len(value) <= 6
    return names_a_secret(name) and not (token_id or _NO_SECRET.fullmatch(value.strip()))


def secrets_in(text: str) -> Iterator[Span]:
    """Where they are in free text, in order and without overlap."""
    end = 0
    for span in sorted([*_named(text), *_unnamed(text)], key=lambda s: (s.start, -s.end)):
        if span.end > end:
            yield span._replace(start=max(span.start, end))
            end = span.end


def _named(text: str) -> Iterator[Span]:
    end = 0
    for label in _NAMED.finditer(text):
        name = label["name"] or label["flag"]
        if label.end() < end or not names_a_secret(name):
            continue
        if value := _VALUE.match(text, label.end()):
            part = value.lastgroup or "bare"
            prose = label["sign"] == ":" and not label["quote"] and name.lower() in _ALSO_PROSE
            if is_secret(name, value[part]) and (
                not prose or len(value[part]) >= _LONGER_THAN_A_WORD
            ):
                yield Span(*value.span(part), name)
            end = value.end()


def _unnamed(text: str) -> Iterator[Span]:
    for url in _URL.finditer(text):
        if user := _USER.match(text, *url.span(1)):
            if user[2] and not _NO_SECRET.fullmatch(user[2]):
                yield Span(*user.span(2), "password")
            elif len(user[1]) >= _LONGER_THAN_A_WORD:
                yield Span(*user.span(1), "token")
    for found in _BY_ITS_FORM.finditer(text):
        yield Span(*found.span(name := found.lastgroup or 0), str(name))
