import json

import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.errors import BadInput
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.engine_args import read_engine_args
from cgcheck.planning.matrix import read_matrix
from cgcheck.planning.selection import Selection
from cgcheck.planning.user_matrix import fitted_matrix
from cgcheck.scenarios.scenario import short_form
from tests.seeded import given


def test_limits_and_options_are_read_as_vllm_s_command_line_spells_them():
    engine = read_engine_args(
        ["--max-model-len=512", "dtype = float16", "a_config.b=True", "a_config.c=fp8", "d=[1]"]
    )
    options = {"a_config": {"b": True, "c": "fp8"}, "d": [1]}
    assert engine == EngineChanges(max_model_len=512, dtype="float16", options=options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["block_size"], "must be NAME=VALUE"),
        (["a=1", "A=2"], "second time"),
        (["a=1", "a.b=2"], "second time"),
        (["enforce_eager=true"], "cgcheck sets the option 'enforce_eager' itself"),
        (["trust_remote_code=true"], "cgcheck sets"),
        (["spec_method=eagle"], "cannot honour the option 'spec_method': .*`drafts`"),
        (["enable-eplb=true"], "'enable_eplb': .* the feature `eplb`"),
        (["enable_dbo=true"], "only with DeepEP"),
        (["data_parallel_rank=1"], "it starts the ranks itself"),
        (["tensor_parallel_size=two"], "must be a number from 1 to 8"),
        (["tensor_parallel_size=4", "data_parallel_size=4"], "16 ranks, and the limit is 8"),
        (["cudagraph_capture_sizes=[4]"], "use `capture_sizes`"),
        (["kv_transfer_config.kv_role=kv_both"], "connector is the feature `connector`"),
        (["max_loras=65"], "takes up to 64"),
        (["max_num_seqs=0"], "`max_num_seqs` has 0"),
        (["dtype=int8"], "`dtype`"),
    ],
)
def test_a_bad_argument_is_refused_with_the_cause(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        read_engine_args(arguments)


@given(st.integers(-(2**63), 2**63) | st.booleans() | st.text() | st.lists(st.integers(0, 9)))
def test_any_json_value_arrives_as_it_was_written(value):
    assert read_engine_args([f"x={json.dumps(value)}"]).options == {"x": value}


@given(st.lists(st.text(alphabet='ab.=-_ "[{1\\\ud800') | st.text(), max_size=3))
def test_any_text_is_read_or_refused(arguments):
    try:
        engine = read_engine_args(arguments)
    except BadInput as error:
        assert "--engine-arg" in str(error)
    else:
        assert bool(engine.options) == bool(arguments)


def test_scenarios_beyond_the_user_s_limits_are_left_out_and_counted():
    whole, arguments = read_matrix(emulated=True), ("max_model_len=100",)
    matrix = fitted_matrix(whole, Selection(engine_args=arguments), {}, read_engine_args(arguments))
    assert "a context of 300" not in [scenario.name for scenario in matrix.scenarios]
    assert matrix.left_out == len(whole.scenarios) - len(matrix.scenarios) > 0


def test_the_graph_mode_none_is_not_taken_for_no_value():
    assert read_engine_args(["graphs=NONE"]).graphs == "NONE"


def test_a_scenario_that_names_a_changed_setup_is_told_where_its_changes_go():
    arguments = ("block_size=32",)
    matrix = fitted_matrix(
        read_matrix(True), Selection(engine_args=arguments), {}, read_engine_args(arguments)
    )
    mine = replace(short_form("mine", ["q1"]), engine=EngineChanges(setup="llama"))
    with pytest.raises(BadInput, match="put the changes into its `engine` table"):
        assign_scenarios(matrix.entries, [mine])
