"""Finds every tensor and number that can be reached from a metadata object."""

import enum
import functools
import logging
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

_LEAVES = (
    *(str, bytes, int, float, types.NoneType, enum.Enum, numpy.ndarray),
    # These lead to the whole program, not to one step's metadata.
    *(type, types.ModuleType, torch.nn.Module, logging.Logger),
)


def reachable_tensors(root: object) -> dict[str, torch.Tensor]:
    return {path: value for path, value in _walk(root) if isinstance(value, torch.Tensor)}


def reachable_scalars(root: object) -> dict[str, int | float]:
    return {path: value for path, value in _walk(root) if isinstance(value, int | float)}


def owner_of(root: object, path: str) -> object:
    """The object whose attribute is at `path`, or None."""
    owner = path.rpartition(".")[0]
    return next((value for at, value in _walk(root) if at == owner), None)


def route(root: object, path: str) -> list[Callable[[Any], Any]]:
    """Lookups that lead from any such root to that path, many times as fast as a walk."""
    queue: deque[tuple[str, object, list[Callable[[Any], Any]]]] = deque([("", root, [])])
    while True:
        at, value, lookups = queue.popleft()
        if at.lstrip(".") == path and isinstance(value, torch.Tensor):
            return lookups
        for step, child in () if _is_leaf(value) else _children(value):
            if path.startswith((at + step).lstrip(".")):
                queue.append((at + step, child, [*lookups, _lookup(value, step)]))


def _lookup(value: Any, step: str) -> Callable[[Any], Any]:
    if step.startswith("["):
        keys = value if isinstance(value, Mapping) else range(len(value))
        return operator.itemgetter(next(key for key in keys if f"[{key}]" == step))
    if step[1:].isidentifier():
        return operator.attrgetter(step[1:])
    return lambda owner: next((child for name, child in _children(owner) if name == step), None)


def _walk(root: object) -> Iterator[tuple[str, object]]:
    """Breadth first, so an object with two paths goes by the shorter one."""
    seen: dict[int, object] = {}
    queue = deque([("", root)])
    while queue:
        path, value = queue.popleft()
        if isinstance(value, torch.Tensor) or _is_leaf(value):
            yield path.lstrip("."), value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path.lstrip("."), value
            queue.extend((path + step, child) for step, child in _children(value))


def _is_leaf(value: object) -> bool:
    return isinstance(value, _LEAVES) or type(value).__module__.startswith("vllm.config")


def _children(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key}]", item) for key, item in value.items())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{name}", item) for name, item in zip(value._fields, value, strict=True))
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, types.FunctionType):
        yield from _closure(value)
    elif isinstance(value, types.MethodType):
        yield from [(".<self>", value.__self__), ("", value.__func__)]
    elif isinstance(value, functools.partial):
        yield from [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    for name, item in list(getattr(value, "__dict__", {}).items()):
        yield f".{name}", item
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType):
                    yield f".{name}", getattr(value, name, None)


def _closure(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f".<{name}>", cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    yield ".<defaults>", function.__defaults__
    yield ".<keyword defaults>", function.__kwdefaults__
