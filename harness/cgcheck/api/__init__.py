"""The public Python API, which the package itself offers under the same names."""

from cgcheck.api.checks import Checker
from cgcheck.api.fixture import checker
from cgcheck.api.result import Finding, Result
from cgcheck.core.errors import BadInput, BrokenRun

__all__ = ["BadInput", "BrokenRun", "Checker", "Finding", "Result", "checker"]
