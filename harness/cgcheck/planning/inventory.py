"""Finds the metadata builders and the graph captures in the installed vLLM's source.

It imports none of it: many of these modules need another GPU, or would start CUDA.
"""

import ast
import contextlib
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from cgcheck.core.caches import cache_folder
from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.files import write_atomically

_ROOT = "AttentionMetadataBuilder"
_SUBCLASS = re.compile(rb"class \w+\([^)]*[Bb]uilder")
_MENTIONS = (b"get_builder_cls", b"cuda.graph(", b".capture_begin(")


class Inventory(NamedTuple):
    """By their qualified names, as an engine records them."""

    builders: tuple[str, ...] = ()
    captures: tuple[str, ...] = ()
    """The functions that begin a capture."""


class _Module(Struct, omit_defaults=True):
    stamp: str
    """It changes whenever the file does."""
    bases: dict[str, list[str]] = {}
    """Of each class, the last parts of their names."""
    captures: list[str] = []


def installed_vllm() -> Path:
    if not ((spec := find_spec("vllm")) and spec.origin):
        raise BrokenRun("vLLM is not installed")
    return Path(spec.origin).parent


def read_inventory(package: Path) -> Inventory:
    modules = _modules(package)
    bases = {name: own for module in modules for name, own in module.bases.items()}
    builders: set[str] = set()
    while more := _subclasses(bases, builders) - builders:
        builders |= more
    captures = {name for module in modules for name in module.captures}
    return Inventory(tuple(sorted(builders)), tuple(sorted(captures)))


def _subclasses(bases: dict[str, list[str]], builders: set[str]) -> set[str]:
    known = {_ROOT, *(name.rpartition(".")[2] for name in builders)}
    return {name for name, own in bases.items() if not known.isdisjoint(own)}


def _modules(package: Path) -> list[_Module]:
    """Parsing takes seconds, so the user's cache keeps what an unchanged file has given."""
    cache, kept = cache_folder() / "inventory.json", dict[str, _Module]()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        kept = msgspec.json.decode(cache.read_bytes(), type=dict[str, _Module])
    found, own = {}, _stamp(__file__)
    for folder, _, names in os.walk(package):
        for file in (f"{folder}/{name}" for name in names if name.endswith(".py")):
            with contextlib.suppress(FileNotFoundError):  # An editor's lock is a dangling link.
                old, stamp = kept.get(file), own + _stamp(file)
                found[file] = old if old and old.stamp == stamp else _parse(file, package, stamp)
    if found != kept:
        with contextlib.suppress(BadInput):
            write_atomically(cache, msgspec.json.encode(found))
    return list(found.values())


def _stamp(file: str) -> str:
    status = os.stat(file)
    return f"{status.st_ctime_ns:x} {status.st_size:x};"


def _parse(file: str, package: Path, stamp: str) -> _Module:
    module, source = _Module(stamp), Path(file).read_bytes()
    if not (any(word in source for word in _MENTIONS) or _SUBCLASS.search(source)):
        return module
    try:
        tree = ast.parse(source)
    except SyntaxError:  # If an engine needs the file, its import names the line.
        return module
    parts = Path(file).relative_to(package.parent).with_suffix("").parts
    aliases: dict[str, str] = {}
    for scope, node in _scoped(tree, ".".join(parts).removesuffix(".__init__")):
        match node:
            case ast.alias(name, str(alias)):
                aliases[alias] = name
            case ast.Assign([ast.Name(alias)], ast.Call(ast.Attribute(attr="get_builder_cls"))):
                aliases[alias] = _ROOT  # A wrapper subclasses another backend's builder.
            case ast.ClassDef(name, bases):
                named = (ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in bases)
                module.bases[f"{scope}.{name}"] = [aliases.get(base, base) for base in named]
            case ast.Call(
                ast.Attribute(ast.Attribute(attr="cuda"), "graph")
                | ast.Attribute(attr="capture_begin")
            ):
                module.captures.append(scope.removesuffix(".<locals>"))
    return module


def _scoped(tree: ast.AST, module: str) -> Iterator[tuple[str, ast.AST]]:
    """Each node in the order of the source, with the qualified name of what holds it."""
    pending = [(module, tree)]
    while pending:
        scope, node = pending.pop()
        yield scope, node
        if isinstance(node, ast.ClassDef):
            scope += f".{node.name}"
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            scope += f".{node.name}.<locals>"
        pending += [(scope, child) for child in ast.iter_child_nodes(node)][::-1]
