"""The matrix: one item for each engine and scenario. The plugin plans and runs them."""

import pytest

from cgcheck.report.failure import describe_failure
from cgcheck.results.run import Case


def test_case(result: Case) -> None:
    if result.verdict == "unsupported":
        pytest.skip(result.reason)
    if result.verdict == "known":
        pytest.xfail(result.reason)
    if result.verdict != "pass":
        pytest.fail(describe_failure(result), pytrace=False)
