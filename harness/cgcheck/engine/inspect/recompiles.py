"""Holds each compiled function to torch.compile's limit, as a server would be held.

A server makes no eager repeats and no reruns, so what only those compile does not count. Each
function has its own allowance: one that grows with every batch must not profit from another's.
"""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from cgcheck.engine.hooks import table as hooks


class _Allowances:
    def __init__(self) -> None:
        self.depth = 0
        self._by_function: Counter[int] = Counter()
        hooks.RECOMPILE_LIMIT.around(self._exceeds)

    def _exceeds(self, original: Any, size: Any, compile_id: Any) -> Any:
        """PyTorch asks this before each compilation."""
        function, counted = compile_id.frame_id, size.num_cache_entries_with_same_id_matched_objs
        if self.depth:
            self._by_function[function] += 1
        counted = 0 if self.depth else counted - self._by_function[function]
        less = dataclasses.replace(size, num_cache_entries_with_same_id_matched_objs=counted)
        return original(less, compile_id)


_allowances = functools.cache(_Allowances)


@contextlib.contextmanager
def beyond_the_recompile_limit() -> Iterator[None]:
    _allowances().depth += 1
    try:
        yield
    finally:
        _allowances().depth -= 1
