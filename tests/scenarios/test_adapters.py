from random import Random

from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.adapters import assign_adapters
from cgcheck.scenarios.drawing.random_script import draw_script
from cgcheck.scenarios.schedule import schedule
from tests.seeded import given

MATRIX = read_matrix(emulated=False)
CACHING = {"enable_prefix_caching": True, "block_size": 16}


def with_adapters(most):
    options = {"enable_lora": True, "max_loras": most, **CACHING}
    return replace(MATRIX.entries[0].setup, options=options)


def by_step(scenario, setup):
    chosen = assign_adapters(scenario, setup)
    laid_out = schedule(scenario, setup.limits)
    return [{chosen[query.request] for query in each.step.queries} for each in laid_out]


@given(st.integers(0, 1 << 30), st.integers(1, 4))
def test_no_step_has_more_adapters_than_slots_and_a_prefix_keeps_its_adapter(seed, most):
    setup = with_adapters(most)
    if scenario := draw_script(Random(seed), setup, [16], 8).scenario():
        assert all(len(active - {0}) <= most for active in by_step(scenario, setup))
        chosen = assign_adapters(scenario, setup)
        assert all(chosen[share.request] == chosen[share.source] for share in scenario.shares)


def test_the_gate_s_scenarios_have_every_number_of_adapters_with_and_without_plain_requests():
    steps = [by_step(scenario, with_adapters(4)) for scenario in MATRIX.scenarios]
    mixes = {(len(active - {0}), 0 in active) for of_one in steps for active in of_one}
    assert {(count, plain) for count in (1, 2, 3, 4) for plain in (True, False)} <= mixes
    assert (0, True) in mixes
    assert any(len(set().union(*of_one) - {0}) > 4 for of_one in steps)
