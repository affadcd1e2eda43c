import pytest

from cgcheck.core.finding import Finding
from cgcheck.session.hangs import Hangs
from tests.samples import case

CASES = {
    ".": case(),
    "F": case(verdict="fail"),
    "H": case(verdict="fail", findings=(Finding("hang", "No progress."),)),
    "k": case(verdict="known", findings=(Finding("hang", "No progress."),)),
}


@pytest.mark.parametrize(
    ("history", "gives_up"),
    [(".HHH", True), ("H.H.H.H.H", True), ("HH.HH", False), ("kkkkkk", False), ("FFFFFF", False)],
)
def test_an_engine_is_given_up_only_after_many_hangs_that_fail(history, gives_up):
    hangs = Hangs()
    for letter in history:
        hangs.add(CASES[letter])
    assert bool(hangs.why_not_run(case().engine)) == gives_up
    assert not hangs.why_not_run("OTHER/llama/FULL")
