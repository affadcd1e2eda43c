"""Checks that vLLM's attention backends compute the same under CUDA graphs as they do eagerly.

    from cgcheck import checker

    def test_padded_decodes(checker):
        result = checker.check("TRITON_ATTN", "3q1s200,2q1s201")
        assert result.passed, result

Only the names in `__all__` are public. They are imported on first use, because vLLM imports this
package in every process, for the plugin of `cgcheck watch`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cgcheck.api import BadInput, BrokenRun, Checker, Finding, Result, checker

__version__ = "0.2.0"
__all__ = ["BadInput", "BrokenRun", "Checker", "Finding", "Result", "__version__", "checker"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("cgcheck.api"), name)


def __dir__() -> list[str]:
    """Where pytest looks for the fixture, given `pytest_plugins = ["cgcheck"]`."""
    return __all__
