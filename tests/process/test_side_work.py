"""Work that runs beside its task."""

import os

import pytest

from cgcheck.process import side_work as module
from cgcheck.process.side_work import side_work


@pytest.mark.parametrize(("wanted", "cores"), [(True, 16), (True, 2), (False, 16)])
def test_a_result_and_an_error_come_back_wherever_the_work_has_run(monkeypatch, wanted, cores):
    monkeypatch.setattr(module, "usable_cores", lambda: cores)
    with side_work(wanted) as start:
        start(int, "an error that nobody asks for")
        process, number, error = start(os.getpid), start(int, "11", 2), start(int, "x")
        assert number() == 3 and (process() != os.getpid()) == (wanted and cores == 16)
        with pytest.raises(ValueError, match="'x'"):
            error()
