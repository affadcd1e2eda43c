"""Reads TOML and JSON files as people save them, and writes files atomically."""

import contextlib
import functools
import gc
import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from cgcheck.core.errors import BadInput, choose
from cgcheck.core.syntax import parse_toml, where_wrong

T = TypeVar("T")
MIB = 1 << 20
MAX_TOML_BYTES = 4 * MIB
MAX_JSON_BYTES = 256 * MIB
_NO_BREAK_SPACE = "\xa0"
"""Text that was copied from a web page has these between its words. Strings keep theirs."""
_STRING_OR_SPACE = re.compile(rf"""("(?:\\.|[^"\\\n])*+"?|'[^'\n]*+'?)|{_NO_BREAK_SPACE}""")


def read_toml(path: Path, schema: type[T], newest_format: int) -> T:
    return _read(path, schema, newest_format, MAX_TOML_BYTES, parse_toml)


def read_json(path: Path, schema: type[T], newest_format: int) -> T:
    def parse(text: str) -> Any:
        return _as_written(text, schema) or json.loads(text, object_pairs_hook=_without_repeats)

    return _read(path, schema, newest_format, MAX_JSON_BYTES, parse)


def read_foreign_json(path: Path) -> dict[str, Any]:
    """A JSON object whose keys are not ours to check. Infinity is spelt as Transformers does."""
    parse = functools.partial(json.loads, parse_constant=lambda name: {"__float__": name})
    return _read(path, dict[str, Any], 0, MAX_TOML_BYTES, parse)


def read_text(path: Path, max_bytes: int = MAX_TOML_BYTES) -> str:
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            raw = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    if too_large or len(raw) > max_bytes:
        raise BadInput(f"{path}: larger than the limit of {max_bytes // MIB} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


def converted(data: Any, schema: type[T]) -> T:
    """Tidying is slow, and a file that cgcheck wrote needs none."""
    try:
        return msgspec.convert(data, schema)
    except msgspec.ValidationError:
        return msgspec.convert(_tidy(data, types.type_info(schema), "$"), schema)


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
        with contextlib.suppress(OSError):
            draft.unlink()
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Parsed data has no cycles, and looking for some takes longer than the parsing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_gc()
def _read(path: Path, schema: type[T], newest: int, most: int, parse: Callable[[str], Any]) -> T:
    """`newest` is the format, if the file is ours, and `most` the limit of its size."""
    text = read_text(path, most)
    try:
        data = _parsed(text, parse)
        if newest:
            _check_format(data, newest)
        return converted(data, schema)
    except (BadInput, msgspec.ValidationError) as error:
        raise BadInput(f"{path}: {error}") from None
    except RecursionError:
        raise BadInput(f"{path}: nested too deeply") from None
    except ValueError as error:
        language = "TOML" if parse is parse_toml else "JSON"
        raise BadInput(f"{path}: not valid {language}: {where_wrong(text, error)}") from None


def _parsed(text: str, parse: Callable[[str], Any]) -> Any:
    if _NO_BREAK_SPACE in text:
        text = _STRING_OR_SPACE.sub(lambda found: found[1] or " ", text)
    data = parse(text)
    if re.search(r"\\u[dD]", text):
        msgspec.json.encode(data)  # Refuses half of a surrogate pair, which no report could hold.
    return data


def _as_written(text: str, schema: type[T]) -> T | None:
    """Decodes a file that cgcheck wrote, which takes less time and memory than for others.

    Such a file is just what its value encodes to, so it cannot have a key twice.
    """
    with contextlib.suppress(msgspec.DecodeError):
        value = msgspec.json.decode(text, type=schema)
        if msgspec.json.format(text, indent=-1).encode() == msgspec.json.encode(value):
            return value
    return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON readers keep the last of two values, which a bad merge can make the wrong one."""
    if len(table := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        where = f" in {table['id']!r}" if "id" in table else ""
        raise BadInput(f"the key {key!r} is given twice{where}")
    return table


def _check_format(data: Any, newest: int) -> None:
    """Comes before all other checks: a newer format may hold keys that are unknown here."""
    table = msgspec.structs.asdict(data) if isinstance(data, msgspec.Struct) else data
    for key, value in table.items() if isinstance(table, dict) else ():
        if _key(key) == "format" and isinstance(value, int) and not 1 <= value <= newest:
            advice = "; upgrade cgcheck" if value > newest else ""
            raise BadInput(f"`format` is {value}, and this cgcheck reads up to {newest}{advice}")


def _key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _tidy(value: Any, expected: types.Type, place: str) -> Any:
    """Respells keys and fixed words as the schema has them, and names a number out of range."""
    match expected, value:
        case types.UnionType(options), _:
            return functools.reduce(lambda tidy, option: _tidy(tidy, option, place), options, value)
        case types.StructType() as table, dict():
            return _tidy_table(value, table, place)
        case types.ListType(item) | types.VarTupleType(item), list():
            return [_tidy(v, item, f"{place}[{i}]") for i, v in enumerate(value)]
        case types.DictType(_, item), dict():
            return {k: _tidy(v, item, f"{place}.{k}") for k, v in value.items()}
        case types.LiteralType(words), str():
            return choose(f"value at `{place}`:", value, map(str, words))
        case types.IntType(ge=int(least), le=int(most)), int() if not least <= value <= most:
            raise BadInput(f"`{place}` has {value}, and must be from {least} to {most}")
    return value


def _tidy_table(table: dict[str, Any], expected: types.StructType, place: str) -> dict[str, Any]:
    fields = {field.encode_name: field.type for field in expected.fields}
    tidy = {}
    for key, value in table.items():
        name = _key(key) if _key(key) in fields else choose(f"key at `{place}`:", key, fields)
        if name in tidy:
            raise BadInput(f"the key {name!r} is given twice at `{place}`")
        tidy[name] = _tidy(value, fields[name], f"{place}.{name}")
    return tidy


def check_writable(folder: Path, option: str = "--results") -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise BadInput(f"{option} {folder}: {nearest} is not a folder that can be written to")
