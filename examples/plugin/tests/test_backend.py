"""The backend's own tests, with cgcheck's fixture. `pytest -n 2` runs them too."""

import pytest

BACKEND = "EXAMPLE_ATTN"


@pytest.mark.parametrize("steps", ["q1s6_q1s3", "3q1s20,2q1s21"])
def test_decodes_are_right_under_a_full_graph(checker, steps):
    result = checker.check(BACKEND, steps)
    assert result.passed, result
    assert result.mode == "full"


def test_it_claims_no_full_graph_for_a_mixed_batch(checker):
    assert checker.check(BACKEND, "q1s6_q5", graphs="FULL").verdict == "unsupported"
