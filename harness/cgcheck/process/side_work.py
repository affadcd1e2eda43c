"""Spreads the slow parts of one task over cores that would be idle."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from cgcheck.process.resources import usable_cores

_FORKS = 6
Start = Callable[..., Callable[[], Any]]
"""Takes a function and its arguments, and gives a function that waits for the result."""


@contextlib.contextmanager
def side_work(wanted: bool) -> Iterator[Start]:
    """Without spare cores, a function runs here, and only once its result is asked for."""
    if not wanted or usable_cores() <= _FORKS:
        yield functools.partial
        return
    with ProcessPoolExecutor(_FORKS, multiprocessing.get_context("fork")) as forks:
        yield lambda function, *arguments: forks.submit(function, *arguments).result
