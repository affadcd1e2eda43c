"""The machine's trouble is an error, and loses no finished case."""

import pytest

from cgcheck.results.run import read_run
from tests.processes import CGCHECK, call, environment, finish, start, until

SMALL = ["--engine-arg=capture_sizes=[4]", "--engine-arg=max_num_seqs=4"]
RUN = [*CGCHECK, "run", "--engine=TRITON_ATTN/llama/NONE", *SMALL]


def test_an_engine_that_is_killed_from_outside_is_an_error(tmp_path):
    batches = ["--batch=q1s3", "--batch=q1s13", "--batch=q1s4"]
    status, output = call([*RUN, *batches], tmp_path, environment("killed-on-one-batch"))
    run = read_run(tmp_path / "results/latest")
    assert status == 3 and run.count() == {"pass": 2, "error": 1} and "from outside" in output


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_disk_that_fills_ends_the_run_in_a_line_and_keeps_its_cases(tmp_path, workers):
    folder, batches = tmp_path / "results/latest", [f"--batch=q1s{n}" for n in range(2, 12)]
    process = start([*RUN, "-n", workers, *batches], tmp_path)
    until((folder / "pointers.jsonl").exists)  # The engine has yet to start.
    (tmp_path / "full").symlink_to("/dev/full")
    (tmp_path / "full").replace(folder / "pointers.jsonl")
    status, output = finish(process)
    run = read_run(folder)
    assert status == 3 and "INTERNALERROR" not in output, output
    assert "No space left" in run.incomplete and 0 < run.count()["pass"] == len(run.cases)
