"""Reads TOML and JSON files as people save them, and writes files atomically."""

import codecs
import functools
import json
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from harness.errors import BadInput, choose

T = TypeVar("T")
MIB = 1 << 20
MAX_TOML_BYTES = 4 * MIB
MAX_JSON_BYTES = 128 * MIB


def read_toml(path: Path, schema: type[T], newest_format: int) -> T:
    return _read(path, schema, newest_format, MAX_TOML_BYTES, "TOML", tomllib.loads)


def read_json(path: Path, schema: type[T], newest_format: int) -> T:
    return _read(path, schema, newest_format, MAX_JSON_BYTES, "JSON", json.loads)


def read_foreign_json(path: Path) -> dict[str, Any]:
    """A JSON object whose keys are not ours to check. Infinity is spelt as Transformers does."""
    parse = functools.partial(json.loads, parse_constant=lambda name: {"__float__": name})
    return _read(path, dict[str, Any], None, MAX_TOML_BYTES, "JSON", parse)


def read_text(path: Path) -> str:
    try:
        return _text(path, MAX_TOML_BYTES)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part of either."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _read(
    path: Path,
    schema: type[T],
    newest_format: int | None,
    max_bytes: int,
    language: str,
    parse: Callable[[str], Any],
) -> T:
    try:
        data = _parsed(_text(path, max_bytes), parse)
        if newest_format:
            _check_format(data, newest_format)
        try:
            return msgspec.convert(data, schema)
        except msgspec.ValidationError:
            return msgspec.convert(_tidy(data, types.type_info(schema), "$"), schema)
    except (BadInput, msgspec.ValidationError) as error:
        raise BadInput(f"{path}: {error}") from None
    except RecursionError:
        raise BadInput(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise BadInput(f"{path}: not valid {language}, or cut short: {error}") from None


def _parsed(text: str, parse: Callable[[str], Any]) -> Any:
    try:
        data = parse(text)
    except ValueError:
        # Text that was copied from a web page has these between its words.
        if "\N{NO-BREAK SPACE}" not in text:
            raise
        data = parse(text.replace("\N{NO-BREAK SPACE}", " "))
    if re.search(r"\\u[dD]", text):
        msgspec.json.encode(data)  # Refuses half of a surrogate pair, which no report could hold.
    return data


def _text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            raw = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    if too_large or len(raw) > max_bytes:
        raise BadInput(f"larger than the limit of {max_bytes // MIB} MiB")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def _check_format(data: Any, newest: int) -> None:
    """Comes before all other checks: a newer format may hold keys that are unknown here."""
    if not isinstance(data, dict):
        return
    for key, value in data.items():
        if _key(key) == "format" and isinstance(value, int) and not 1 <= value <= newest:
            advice = "; upgrade cgcheck" if value > newest else ""
            raise BadInput(f"`format` is {value}, and this cgcheck reads up to {newest}{advice}")


def _key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _tidy(value: Any, expected: types.Type, place: str) -> Any:
    """Respells keys and fixed words the way that the schema has them."""
    if isinstance(expected, types.UnionType):
        for option in expected.types:
            if _fits(value, option):
                return _tidy(value, option, place)
    elif _fits(value, expected):
        match expected:
            case types.StructType():
                return _tidy_table(value, expected, place)
            case types.ListType() | types.VarTupleType():
                item = expected.item_type
                return [_tidy(v, item, f"{place}[{i}]") for i, v in enumerate(value)]
            case types.DictType():
                item = expected.value_type
                return {k: _tidy(v, item, f"{place}.{k}") for k, v in value.items()}
            case types.LiteralType():
                return choose(f"value at `{place}`:", value, map(str, expected.values))
    return value


def _fits(value: Any, expected: types.Type) -> bool:
    if isinstance(expected, types.StructType | types.DictType):
        return isinstance(value, dict)
    if isinstance(expected, types.ListType | types.VarTupleType):
        return isinstance(value, list)
    return isinstance(expected, types.LiteralType) and isinstance(value, str)


def _tidy_table(table: dict[str, Any], expected: types.StructType, place: str) -> dict[str, Any]:
    fields = {field.encode_name: field.type for field in expected.fields}
    tidy = {}
    for key, value in table.items():
        name = _key(key) if _key(key) in fields else choose(f"key at `{place}`:", key, fields)
        if name in tidy:
            raise BadInput(f"the key {name!r} is given twice at `{place}`")
        tidy[name] = _tidy(value, fields[name], f"{place}.{name}")
    return tidy
