from typing import get_args

import pytest
from hypothesis import strategies as st

from cgcheck.core.errors import BadInput
from cgcheck.core.spec import Setup
from cgcheck.core.step import Pause
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.long_form import RequestTable, long_form
from cgcheck.scenarios.scenario import short_form
from cgcheck.scenarios.schedule import schedule
from cgcheck.scenarios.script import script_of
from cgcheck.scenarios.tokens import Tokens
from tests.samples import LIMITS
from tests.seeded import given


def test_a_pause_ends_all_requests_so_later_contexts_are_prefilled_after_it():
    scenario = short_form(None, ["q1s6", " Sleep ", "WAKE", "q1s7_q2"])
    assert scenario.text == "q1s6,sleep1,wake,q1s7_q2" and scenario.is_short
    assert [(each.id.label, each.step.text) for each in schedule(scenario, LIMITS)] == [
        ("context 1 of 2", "q5"),
        ("step 1 of 2", "q1s6"),
        ("context 2 of 2", "sleep1,wake,q6"),
        ("step 2 of 2", "q1s7_q2"),
    ]


def test_each_reload_swaps_the_checkpoint():
    scenario = short_form(None, ["q1", "reload", "q2", "sleep 2", "wake", "reload", "q3"])
    weights = Tokens(scenario, 512, Setup(limits=LIMITS)).weights
    assert [each.checkpoint for each in weights.values()] == [0, 1, 0]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("sleep1,q1", "`wake` follows each sleep"),
        ("wake,q1", "`wake` follows each sleep"),
        ("sleep2,wake,q1", "discards the weights"),
        ("q1,reload", "a batch must follow `reload`"),
        ("reload,idle,q1", "not idle"),
    ],
)
def test_pauses_in_an_order_that_no_engine_survives_are_refused(steps, cause):
    with pytest.raises(BadInput, match=cause):
        short_form(None, steps.split(","))


@pytest.mark.parametrize("later", [{"a": "decode"}, {"b": "prompt 1"}])
def test_neither_a_request_nor_a_prefix_outlives_a_pause(later):
    requests = {"a": 20} | ({"b": RequestTable("a", 16)} if "b" in later else {})
    with pytest.raises(BadInput, match="outlives"):
        long_form("any", requests, [{"a": "decode"}, "reload", later])


def test_only_a_setup_with_sleep_mode_takes_a_pause():
    with pytest.raises(BadInput, match="needs the option `enable_sleep_mode`"):
        assign_scenarios(read_matrix(emulated=True).entries, [short_form(None, ["reload", "q1"])])


@given(st.lists(st.sampled_from(["q1", "q1s2", "q3_q1s5", "idle", *get_args(Pause)])))
def test_any_sequence_is_refused_or_survives_as_text_and_as_a_script(steps):
    try:
        scenario = short_form(None, steps)
    except BadInput:
        return
    assert scenario.text == ",".join(steps) == script_of(scenario).scenario().text
