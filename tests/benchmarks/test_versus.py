"""Two checkouts side by side."""

import pytest

from benchmarks.versus import Checkout, Figure, Timing, row, twin_figures, with_a_verdict


def test_a_longer_gate_with_more_cases_may_be_the_faster_one():
    figures = Figure(100, cases=1000), Figure(120, cases=2400)
    assert row("gate", *figures).split()[-2:] == ["1.20", "2.00"]


def test_a_run_that_fails_gets_no_time(tmp_path):
    (tmp_path / "harness").mkdir()
    (tmp_path / "harness/__main__.py").write_text("import sys; sys.exit(str(sys.argv))")
    with pytest.raises(SystemExit, match=r"(?s)--only=two words.*has failed"):
        Checkout(tmp_path).run(["--only=two words"])


def test_a_line_that_one_checkout_refuses_is_timed_in_neither():
    judged, refused = Timing(1, 30, 2 << 30, ""), Timing(4, 1, 0, "")
    ours, _ = with_a_verdict([[judged, judged], [judged._replace(seconds=90), refused]])
    assert [figure.value for figure in twin_figures(ours).values()] == [30, 30, 2]
