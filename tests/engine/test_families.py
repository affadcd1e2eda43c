"""Backends and layers that a model or its cache type brings, healthy and with a fault."""

import pytest

from cgcheck.core.features import with_features
from cgcheck.scenarios.file import scenario_of
from tests.engines import SETUPS, kinds, with_known_failures
from tests.processes import CGCHECK, call, environment

SHORT = {"sizes": (4,), "length": 32}


@pytest.mark.parametrize(
    ("setup", "backend", "fault"),
    [
        ("experts", "TRITON_ATTN", "cloned-seq-lens"),
        ("diffkv", "TRITON_ATTN_DIFFKV", "cloned-seq-lens"),
        ("turboquant", "TURBOQUANT", "turboquant-clones-seq-lens"),
        ("linear", "LINEAR", "linear-clones-state-indices"),
    ],
)
def test_it_passes_under_a_full_graph_unless_a_tensor_moves(start, setup, backend, fault):
    def case(planted):
        limits = {"sizes": (2,), "seats": 2, "length": 12}
        return start(planted, "FULL_DECODE_ONLY", setup=setup, backend=backend, **limits)("q1s9")

    assert case("").verdict == "pass"
    assert {"moved-pointer", "output-mismatch"} <= set(kinds(case(fault)))


def test_chunked_local_attention_is_right_across_its_chunks(start):
    case = start("", "PIECEWISE", setup="chunked", **SHORT)("q1s16_q1s17_q2s17")
    assert (case.verdict, case.checks[-1]) == ("pass", "reference")
    faulty = start("chunks-twice-as-long", "PIECEWISE", setup="chunked", **SHORT)
    assert "reference-mismatch" in kinds(faulty("q1s17"))


def test_turboquant_s_drafts_lose_their_context_under_a_full_graph(start):
    options = {"setup": "turboquant-drafts", "backend": "TURBOQUANT", "sizes": (4,), "length": 16}
    run = start("", "FULL_AND_PIECEWISE", seats=1, **options)
    assert kinds(run(scenario_of([{"a": "draft 3"}], {"a": 7})))[:2] == [
        "frozen-launch",
        "output-mismatch",
    ]
    assert with_known_failures(run).verdict == "known"


def test_linear_attention_gives_a_prompt_of_one_token_a_stranger_s_state(start):
    run = start("", "NONE", setup="linear", **SHORT)
    assert run("q2").verdict == "pass"
    assert kinds(run("q1"))[0] == "padding-leak"
    assert with_known_failures(run).verdict == "known"


def test_a_fault_that_a_drafter_s_calibration_meets_is_no_excuse_for_an_error(start):
    setup = with_features(SETUPS["linear"], ["eagle", "int8"])
    own = {name: getattr(setup, name) for name in ("drafts", "drafter", "speculation", "options")}
    run = start("", "NONE", setup="linear", seats=2, **own, **SHORT)
    assert "reference-mismatch" in kinds(run("2q1s9,2q1s10"))


def test_a_backend_that_its_model_picks_is_left_out_where_an_option_rules_it_out(tmp_path):
    options = ["--emulate", "--profile=nightly", "--engine-arg=block_size=8", "--collect-only"]
    command = [*CGCHECK, "run", "--backend=TRITON_ATTN_DIFFKV", *options]
    status, output = call(command, tmp_path, environment())
    assert status == 4 and "block_size not supported" in output, output
