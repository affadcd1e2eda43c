"""What a watched worker makes of its steps."""

import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.core.evidence import FreedMemory, RowError
from cgcheck.core.limits import Limits
from cgcheck.core.live import Comparison, LiveBatch, LiveFacts, Outputs
from cgcheck.core.spec import EngineSpec, Setup
from cgcheck.core.survey import Environment
from cgcheck.results.run import read_run
from cgcheck.scenarios.file import read_scenarios, scenario_file
from cgcheck.scenarios.schedule import beyond_limits
from cgcheck.session.live.history import scenario_of
from cgcheck.session.live.worker import WatchedWorker
from tests.seeded import given

LIMITS = Limits(256, 8192, 1 << 20, capture_sizes=(1, 8, 64))
ENGINE = EngineSpec("", Setup(limits=replace(LIMITS, max_num_seqs=8)), "FULL_AND_PIECEWISE")
FACTS = LiveFacts(Environment("GPU"), "ANY", ENGINE.graphs, LIMITS, 0, ENGINE)
NO_RERUNS = Outputs()


def batch(*requests, mode="full", number=1):
    """Each request is its name, its start, its count and whether it is in its prompt."""
    names, starts, counts, prompting = zip(*requests, strict=True)
    tokens = sum(counts)
    return LiveBatch(
        number, names, starts, counts, prompting, sum(prompting), tokens, mode, len(names), tokens
    )


def decodes(count, mode="full"):
    return batch(*((f"secret-{n}", 9, 1, False) for n in range(count)), mode=mode)


def worker(folder, outputs=NO_RERUNS, **changes):
    watched = WatchedWorker(str(folder), outputs)
    watched.started(replace(FACTS, **changes))
    return watched


def findings(folder):
    return [finding for case in read_run(folder).cases for finding in case.findings]


@pytest.mark.parametrize(
    ("step", "replayed", "promised"),
    [
        (decodes(8), True, None),
        (decodes(8), False, "full"),
        (decodes(8, "piecewise"), True, "full"),
        (decodes(9, "piecewise"), True, None),
        (decodes(9, "eager"), False, "piecewise"),
        (decodes(65, "eager"), False, None),
        (batch(("a", 0, 1, True), mode="piecewise"), True, None),
    ],
)
def test_only_a_step_below_its_promise_is_a_finding(tmp_path, step, replayed, promised):
    worker(tmp_path).stepped(step, replayed)
    assert [finding.field for finding in findings(tmp_path)] == [promised] * bool(promised)


def test_one_cause_is_printed_once_by_each_rank_and_no_request_s_name_is_written(tmp_path, capfd):
    for rank in (0, 1):
        watched = worker(tmp_path, rank=rank, first_of_its_batch=not rank)
        for size in (4, 8):
            freed = (FreedMemory(0x1000 * size, size, "attend", False),)
            watched.compared(
                decodes(size), replace(decodes(size).evidence("target", rank), freed=freed)
            )
    assert [finding.ranks for finding in findings(tmp_path)] == [(0,), (1,)]
    lines = [line for line in capfd.readouterr().err.splitlines() if "dangling-pointer" in line]
    assert len(lines) == 2 and "rank 1: 4q1s10" in lines[1]
    assert not any("secret" in file.read_text() for file in tmp_path.rglob("*.*"))


def test_two_engines_of_one_command_keep_their_own_cases(tmp_path):
    for steps in (1, 2):
        watched = worker(tmp_path)
        for _ in range(steps):
            watched.stepped(decodes(1), True)
        watched.save(now=True)
    assert sorted(case.steps for case in read_run(tmp_path).cases) == [1, 2]


def test_rejected_drafts_and_a_preemption_are_read_from_the_lengths():
    steps = [batch(("a", start, 4, False)) for start in (10, 12, 16)] + [batch(("a", 0, 19, True))]
    scenario = scenario_of("mine", steps, replace(FACTS, drafts=3))
    queries = [step.queries[0] for step in scenario.steps]
    assert [(q.request, q.start, q.rejected) for q in queries] == [
        (0, 10, 2),
        (0, 12, 0),
        (0, 16, 0),
        (1, 0, 0),
    ]


def test_a_long_context_is_shortened_and_keeps_its_place_in_a_block():
    (query,) = scenario_of("mine", [batch(("a", 500_000, 1, False))], FACTS).steps[0].queries
    assert query.end <= 8192 and query.start % 256 == 500_000 % 256


REQUEST = st.tuples(
    st.sampled_from("abcdef"), st.integers(0, 12) | st.integers(0, 1 << 19), st.integers(1, 1000)
)


@given(st.lists(st.lists(REQUEST, min_size=1, unique_by=lambda r: r[0]), min_size=1, max_size=16))
def test_any_steps_become_a_file_that_fits_its_own_engine(tmp_path_factory, steps):
    batches = [batch(*((*request, request[2] > 1) for request in step)) for step in steps]
    file = tmp_path_factory.getbasetemp() / "steps.toml"
    file.write_text(scenario_file([scenario_of("mine", batches, FACTS)]))
    (read,) = read_scenarios(file)
    assert beyond_limits(read, read.engine) is None
    assert [query.count for query in read.steps[-1].queries] == [count for *_, count in steps[-1]]


@pytest.mark.parametrize(("spoiled", "named"), [("new", True), ("old", False)])
def test_a_bug_is_named_from_the_wrong_request_s_previous_step(tmp_path, spoiled, named):
    padded = batch(("old", 9, 4, False), ("new", 0, 4, True))._replace(prompt_lengths=(5, 1))
    later = batch(("new", 4, 4, False), ("old", 13, 4, False), number=2)._replace(before=padded)
    place, environment = later.names.index(spoiled), Environment("GPU", vllm="0.36.0")
    watched = worker(tmp_path, backend="MAMBA2", environment=environment)
    watched.rerun(later, Comparison("solo", "target", RowError(place, 1, 1.1), 0.01, (place,)))
    bugs = [bug.name for case in read_run(tmp_path).cases for bug in case.bugs]
    assert bugs == ["recurrent-placeholder-drafts"] * named


def test_a_finding_s_scenario_has_the_wrong_request_s_previous_step_however_long_ago(tmp_path):
    first = batch(("a", 0, 5, True))._replace(prompt_lengths=(5,))
    wrong = batch(("a", 5, 1, False), number=2)._replace(before=first)
    watched = worker(tmp_path)
    for number in range(1, 100):
        watched.stepped(decodes(1)._replace(number=number), True)
    watched.rerun(wrong, Comparison("solo", "target", RowError(0, 5, 1.1), 0.01, (0,)))
    scenario, _ = read_scenarios(tmp_path / "steps.toml")
    assert [(step.queries[0].request, step.text) for step in scenario.steps] == [
        (0, "q5"),
        (0, "q1s6"),
    ]
