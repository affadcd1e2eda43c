"""Two checkouts side by side."""

import pytest

from benchmarks.versus import Timing, row, timed


def test_a_longer_gate_with_more_cases_may_be_the_faster_one():
    assert row("gate", Timing(100, 1000), Timing(120, 2400)).split()[-2:] == ["1.20", "2.00"]


def test_a_run_that_fails_gets_no_time(tmp_path):
    (tmp_path / "Makefile").write_text("check:\n\t@echo $(ARGS); false\n")
    with pytest.raises(SystemExit, match=r"(?s)--only=two words.*has failed"):
        timed(tmp_path, ["--only=two words"])
