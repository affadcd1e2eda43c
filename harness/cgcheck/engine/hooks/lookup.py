"""Asks whether a module or a class of the installed vLLM has a name."""

import functools
import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

_ANY_ARGUMENTS = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}


def exists(place: str, names: str = "") -> bool:
    return not unmet({place: names})


def unmet(assumed: Mapping[str, str]) -> list[str]:
    return [gap for place, names in assumed.items() for gap in _gaps(place, names.split())]


def _gaps(place: str, names: list[str]) -> Iterator[str]:
    module, _, inner = place.partition(":")
    try:
        root: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        # Any other module that is missing is a fault of the installation.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        yield f"the module {module}"
        return
    if inner and not hasattr(root, inner):
        yield f"{module}.{inner}"
        return
    for name in names:
        name, _, parameters = name.rstrip(")").partition("(")
        *owners, last = path = [*filter(None, [inner]), *name.split(".")]
        owner = functools.reduce(lambda outer, part: getattr(outer, part, None), owners, root)
        where = ".".join([module, *path])
        if not _has(owner, last):
            yield where
        elif parameters:
            taken = inspect.signature(getattr(owner, last)).parameters
            # A plugin may have wrapped it, and then passes on whatever it gets.
            if {each.kind for each in taken.values()} >= _ANY_ARGUMENTS:
                continue
            absent = (wanted for wanted in parameters.split(",") if wanted not in taken)
            yield from (f"the parameter {wanted} of {where}" for wanted in absent)


def _has(owner: Any, name: str) -> bool:
    """An attribute of instances shows in the class's annotations, or in the code of its methods."""
    if hasattr(owner, name):
        return True
    for cls in getattr(owner, "__mro__", ()):
        methods = (inspect.unwrap(m) for m in vars(cls).values() if inspect.isfunction(m))
        used = (getattr(method, "__code__", None) for method in methods)
        if name in inspect.get_annotations(cls) or any(c and name in c.co_names for c in used):
            return True
    return False
