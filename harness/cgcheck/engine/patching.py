"""How a patch is attached."""

import functools
from collections.abc import Callable
from typing import Any

from cgcheck.core.errors import BrokenRun


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with a function that gets the original as its first argument."""
    if not hasattr(owner, name):
        where = getattr(owner, "__name__", type(owner).__name__)
        raise BrokenRun(f"this vLLM has no {where}.{name}, which cgcheck relies on")
    original = getattr(owner, name)

    def replace(replacement: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)

    return replace


def before(owner: Any, name: str, notify: Callable[..., object]) -> None:
    """`notify` gets the positional arguments of each call, and cannot change the call."""

    @around(owner, name)
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        notify(*args)
        return original(*args, **kwargs)


def after(owner: Any, name: str, notify: Callable[..., object]) -> None:
    """`notify` gets the result, and then the positional arguments."""

    @around(owner, name)
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        notify(result := original(*args, **kwargs), *args)
        return result
