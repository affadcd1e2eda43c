"""`make bench`: its arithmetic on made-up timings, and one real run."""

import sys

from benchmarks import conditions, gate
from benchmarks.stopwatch import IMPORT, START, STEPS, SURVEY, Lap
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.file import read_scenarios
from tests.processes import call
from tests.samples import case, run


def timed(seconds, laps, cases=()):
    return gate.Timed(run(*cases), 0.0, seconds, laps, 2 * 10**9, 10**9)


GATE = timed(
    40.0,
    [Lap(IMPORT, 1, 11), Lap(SURVEY, 12, 3), Lap(START, 20, 6), Lap(START, 21, 7)],
    [
        case(str(n), backend=b, error=0.0)
        for b, count in (("A", 30), ("B", 10))
        for n in range(count)
    ],
)


def test_the_wall_time_is_split_at_the_survey_and_at_the_first_engine():
    words = " ".join(gate.describe(GATE).split())
    assert "12 s import 3 s survey 5 s workers' start and collection 20 s engines" in words
    assert "2 engines: 13 s engine start" in words


def test_the_baseline_scales_starts_by_engines_and_steps_by_cases(monkeypatch):
    asked = []

    def alone(name, options):
        asked.append(options)
        return timed(25.0, [Lap(SURVEY, 0, 3), Lap(STEPS, 0, 2)])

    monkeypatch.setattr(gate, "timed_run", alone)
    assert gate.baseline_seconds(GATE, 1, ["--engine", "llama", "--strict"]) == 2 * 20 + 4 * 2
    assert asked == [["--strict", "-n0", "--engine=B/llama/full"]]


def test_ten_times_the_scenarios_all_run_and_mostly_have_tokens_of_their_own(tmp_path):
    matrix = read_matrix(emulated=False)
    (tmp_path / "more.toml").write_text(conditions.multiplied(matrix, 10))
    more = read_scenarios(tmp_path / "more.toml")
    assert len({scenario.slug for scenario in more}) == 10 * len(matrix.scenarios)
    assert len({scenario.seed for scenario in more}) > 8 * len(matrix.scenarios)
    assert len(assign_scenarios(matrix.entries, more)[0].scenarios) == 10 * len(
        assign_scenarios(matrix.entries, matrix.scenarios)[0].scenarios
    )


def test_a_real_run_books_its_time_to_the_engine_s_name(tmp_path):
    case = "--engine=TRITON_ATTN/llama/NONE", "--batch=q1s2"
    command = [sys.executable, "-m", "benchmarks.gate", "--sample=0", "-n0", *case]
    status, output = call(command, tmp_path)
    assert status == 0 and " s  TRITON_ATTN/llama/NONE" in output, output
