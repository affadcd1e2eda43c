"""How a hook is declared and attached."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from unittest import mock

from cgcheck.core.errors import BrokenRun
from cgcheck.engine.hooks.lookup import unmet

Undo = contextlib.ExitStack[bool | None]
"""A patch stays for the life of the process, unless this is used in a `with` statement."""


class Hook(NamedTuple):
    """One name that cgcheck patches.

    Each way to attach it takes an `on`, to patch one object or another module in place of the
    declared owner.
    """

    target: str
    """`module:name` or `module:Class.name`, and perhaps `(parameters,that,it,must,take)`."""
    why: str
    needed_for: Literal["observing", "driving", "some engines", "if present"] = "some engines"
    """The first two are checked at the start, and the third as it is attached. The last is
    attached only where it exists."""

    @property
    def name(self) -> str:
        return self._path[-1]

    def gaps(self) -> list[str]:
        module, _, rest = self.target.partition(":")
        path, bracket, parameters = rest.partition("(")
        owner, _, name = path.rpartition(".")
        return unmet({f"{module}:{owner}": name + bracket + parameters})

    def exists(self) -> bool:
        return not self.gaps()

    def is_loaded(self) -> bool:
        """For a module that only some models import, and whose import could start CUDA."""
        return self.target.partition(":")[0] in sys.modules and self.exists()

    def original(self, on: Any = None) -> Any:
        if not hasattr(owner := self._owner(on), self.name):
            where = getattr(owner, "__name__", type(owner).__name__)
            raise BrokenRun(f"this vLLM has no {where}.{self.name}, which cgcheck relies on")
        return getattr(owner, self.name)

    def replace(self, value: object, on: Any = None) -> Undo:
        self.original(on)
        undo = contextlib.ExitStack()
        undo.enter_context(mock.patch.object(self._owner(on), self.name, value))
        return undo

    def returns(self, result: object, on: Any = None) -> Undo:
        """Makes the function do nothing but that."""
        return self.around(lambda *args, **kwargs: result, on)

    def around(self, replacement: Callable[..., Any], on: Any = None) -> Undo:
        """`replacement` gets the original function as its first argument."""
        original = self.original(on)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        return self.replace(patched, on)

    def before(self, notify: Callable[..., object], on: Any = None) -> Undo:
        """`notify` gets the positional arguments of each call, and cannot change the call."""

        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            notify(*args)
            return original(*args, **kwargs)

        return self.around(call, on)

    def after(self, notify: Callable[..., object], on: Any = None) -> Undo:
        """`notify` gets the result, and then the positional arguments."""

        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            notify(result := original(*args, **kwargs), *args)
            return result

        return self.around(call, on)

    @property
    def _path(self) -> list[str]:
        return self.target.partition(":")[2].partition("(")[0].split(".")

    def _owner(self, on: Any) -> Any:
        if on is not None:
            return on
        module = importlib.import_module(self.target.partition(":")[0])
        return functools.reduce(getattr, self._path[:-1], module)
