"""Checks vLLM's attention backends under CUDA graphs, from your own tests.

    from cgcheck import checker

    def test_padded_decodes(checker):
        result = checker.check("TRITON_ATTN", "3q1s200,2q1s201")
        assert result.passed, result

Only the names in `__all__` are public. docs/api.md has the manual.
"""

from cgcheck._checker import Checker
from cgcheck._fixture import checker
from cgcheck._result import Finding, Result
from harness import __version__
from harness.core.errors import BadInput, BrokenRun

__all__ = ["BadInput", "BrokenRun", "Checker", "Finding", "Result", "__version__", "checker"]
