"""What a second run finds out about a step that went wrong."""

import pytest

from tests.engines import kinds

GRAPHS = "FULL_DECODE_ONLY"
A_STRANGER = "q1s5_q1s20,q1s6_q1s9"
"""Two steps of one shape, and a new request in the second row."""


def test_a_table_that_is_refilled_only_for_a_new_shape_is_the_cause_with_its_rows(start):
    run = start("block-table-refilled-for-a-new-shape", GRAPHS, explains=True)
    cause, *effects = run(A_STRANGER).findings
    assert (cause.kind, cause.at.number) == ("stale-contents", 2) and effects
    assert cause.field == "block_table of model.layers.0.self_attn.attn"
    (field,) = run.evidence.steps[-1].explanation.stale
    assert (field.rows, field.column, field.repairs) == ((1,), 0, True)
    assert f"should hold {field.wanted[0]:.0f}," in cause.message
    assert run("3q1s4").verdict == "pass"


@pytest.mark.parametrize(
    ("fault", "setup", "batch", "field"),
    [
        (
            "runner-gathers-tables-for-a-new-shape",
            "llama",
            "q1s5,q7,q1s3",
            "block_tables[0] of the",
        ),
        ("buffer-partly-refilled", "llama", "2q1s40", "block_table of"),
        ("state-indices-refilled-for-a-new-shape", "mamba", A_STRANGER, "state_indices_tensor_d"),
        ("stale-padding-states", "mamba", "4q1s3,3q1s4", "state_indices_tensor_d"),
    ],
)
def test_other_stale_buffers_are_named_too(start, fault, setup, batch, field):
    cause = start(fault, GRAPHS, setup=setup, explains=True)(batch).findings[0]
    assert cause.kind == "stale-contents" and cause.field.startswith(field)
    assert cause.message.endswith("the step is right.")


@pytest.mark.parametrize(
    ("fault", "graphs", "layer"),
    [
        ("newest-key-dropped", "NONE", 0),
        ("second-layer-has-another-scale", "NONE", 1),
        ("second-layer-s-graph-has-another-scale", GRAPHS, 1),
        ("cloned-seq-lens", GRAPHS, 0),
    ],
)
def test_the_first_wrong_layer_is_named_and_no_field_is_blamed_in_vain(start, fault, graphs, layer):
    case = start(fault, graphs, explains=True)("q1s5_q1s20")
    assert "stale-contents" not in kinds(case)
    assert {f.layer for f in case.findings if f.layer} == {f"model.layers.{layer}"}
