"""Reads the values of `--engine-arg`."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.errors import BadInput
from cgcheck.core.files import converted

_NAME = re.compile(r"[a-z]\w*(\.[a-z]\w*)?", re.ASCII)
_OWN = set(EngineChanges.__struct_fields__) - {"setup", "options"}
_WORDS = {"true": True, "false": False, "none": None}


def read_engine_args(arguments: Iterable[str]) -> EngineChanges:
    """Each is NAME=VALUE, where the value is JSON or plain text."""
    own: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = (part.strip() for part in argument.partition("="))
        name = name.lstrip("-").replace("-", "_").lower()
        if not (equals and text and _NAME.fullmatch(name)):
            raise BadInput(f"--engine-arg {argument!r} must be NAME=VALUE, such as block_size=32")
        table = own if name in _OWN else options
        outer, _, name = name.rpartition(".")
        if outer:
            table = table.setdefault(outer, {})
        if not isinstance(table, dict) or name in table:
            raise BadInput(f"--engine-arg {argument!r} sets a value for the second time")
        # As a graph mode, NONE is a name.
        table[name] = text.strip('"').upper() if table is own and name == "graphs" else _value(text)
    stated = {name: value for name, value in own.items() if value is not None}
    try:
        engine = converted(stated | {"options": options}, EngineChanges)
        msgspec.json.encode(engine)
    except (BadInput, msgspec.ValidationError, UnicodeError, RecursionError) as error:
        cause = re.sub(r"`(engine|\$)\.", "`", str(error))
        raise BadInput(f"--engine-arg: {cause}") from None
    return engine


def _value(text: str) -> Any:
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else json.loads(text)
    except (ValueError, RecursionError):
        return text
