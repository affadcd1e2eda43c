"""Scenarios with a batch for each data-parallel rank."""

import pytest
from hypothesis import strategies as st

from cgcheck.core.errors import BadInput
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.file import read_scenarios, scenario_file
from cgcheck.scenarios.long_form import RequestTable, long_form
from cgcheck.scenarios.placement import last_batches, placement
from cgcheck.scenarios.scenario import short_form
from tests.seeded import given

BATCHES = st.sampled_from(["idle", "q3", "q1s4", "2q1s4", "q1s5_q3", "q2s5"])


def test_a_request_continues_only_one_of_its_own_rank():
    scenario = short_form(None, ["q3|idle", "idle|q1s4", "q1s4|q1s5"])
    assert [[q.request for q in step.queries] for step in scenario.steps] == [[0], [1], [0, 1]]
    assert (scenario.ranks, scenario.contexts) == ((0, 1), {0: 0, 1: 3})


@given(st.lists(st.lists(BATCHES, min_size=2, max_size=4).map("|".join), max_size=5))
def test_the_ranks_batches_survive_as_text_and_as_a_file(tmp_path_factory, steps):
    scenario = short_form("mine", [*steps, "idle|q2"])
    assert short_form("mine", scenario.text.split(",")) == scenario
    file = tmp_path_factory.getbasetemp() / "ranks.toml"
    file.write_text(scenario_file([scenario]))
    assert read_scenarios(file) == [scenario]


@given(st.text(alphabet="q1s2_| idle", max_size=12))
def test_any_step_with_bars_is_read_or_refused(text):
    try:
        scenario = short_form(None, [f"{text}|{text}"])
    except BadInput:
        return
    assert len(scenario.ranks) == len(scenario.steps[0].queries) > 1


@pytest.mark.parametrize(
    ("step", "cause"),
    [("q1|", "malformed"), ("idle|idle", "must be a batch"), ("q1|" * 8 + "q1", "more than 8")],
)
def test_a_bad_step_is_refused_with_the_cause(step, cause):
    with pytest.raises(BadInput, match=cause):
        short_form(None, [step])


def test_requests_without_a_rank_are_dealt_out_unevenly():
    batches = last_batches(short_form(None, ["6q1s9"]), 2)
    assert [batch.text for batch in batches] == ["4q1s9", "2q1s9"]
    assert [batch.text for batch in last_batches(short_form(None, ["q3"]), 2)] == ["q3", "idle"]


def test_a_request_is_served_where_its_prefix_is_cached():
    requests = {"a": 32, "b": RequestTable(context=32, prefix="a", shared=16)}
    steps = [{"a": "decode", "b": "decode"}]
    assert placement(long_form("mine", requests, steps), 2) == {0: 0, 1: 0}
    requests["b"] = RequestTable(context=32, prefix="a", shared=16, rank=1)
    with pytest.raises(BadInput, match="must be on the rank of its prefix"):
        long_form("mine", requests, steps)


def test_a_scenario_with_ranks_runs_only_where_there_are_enough():
    entries = read_matrix(emulated=True, profile="nightly").entries
    homes = [e for e in assign_scenarios(entries, [short_form(None, ["q1|q2"])]) if e.scenarios]
    assert homes and all(entry.setup.ranks.data == 2 for entry in homes)
    with pytest.raises(BadInput, match="`data_parallel_size` to be at least 3"):
        assign_scenarios(entries, [short_form(None, ["q1|q2|q3"])])
