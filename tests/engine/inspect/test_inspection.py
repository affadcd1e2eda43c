"""Audits and reruns on real vLLM, each with a fault that comparing outputs cannot pin down."""

import pytest

from cgcheck.checks.launches import EQUAL_BITS
from tests.engines import kinds

GRAPHS = "FULL_DECODE_ONLY"


@pytest.fixture
def planted(start):
    return lambda fault, setup="llama": start(fault, GRAPHS, setup=setup, sizes=(4,))


def test_a_write_to_a_free_block_fails_though_no_output_changes(planted):
    run = planted("padding-marker-used-as-slot")
    assert run("decode 4").verdict == "pass"
    (finding,) = run("decode 3").findings
    assert finding.kind == "stray-write" and "which no request holds" in finding.message


def test_so_does_one_that_comes_after_the_forward(planted):
    case = planted("write-after-the-forward")("q1")
    assert kinds(case) == ["stray-write"] and case.findings[0].step.startswith("step 1 of 1")


def test_a_slot_that_the_graph_leaves_unwritten_is_named(planted):
    case = planted("padded-into-fresh-tensors")("q1s6_q1s9")
    (finding,) = [f for f in case.findings if f.kind == "stray-write"]
    assert finding.message.startswith("the step did not write token 5 of request 0 (block")


def test_a_cached_value_that_only_a_later_step_would_read_is_checked_at_once(planted):
    (finding,) = planted("graph-stores-other-values")("q1s6_q1s9").findings
    assert finding.kind == "stray-write"
    assert finding.message.startswith("token 5 of request 0 (block")


@pytest.mark.parametrize(
    ("fault", "poisons"),
    [
        ("queries-scaled-per-tensor", {"padding rows", "the graph pool", "unwritten memory"}),
        ("masked-entries-not-quite-zero", {"unused cache"}),
        ("scale-taken-over-padding-rows", {"the graph pool", "unwritten memory"}),
    ],
)
def test_a_leak_names_the_poison_that_reaches_a_real_row(planted, fault, poisons):
    case = planted(fault)("q1s6_q1s9_q1s3")
    assert case.verdict == "fail"
    assert {f.field for f in case.findings if f.kind == "padding-leak" and not f.hazard} == poisons


def test_the_state_of_a_block_s_last_owner_must_not_reach_a_new_request(planted):
    assert kinds(planted("new-request-keeps-old-state", "mamba")("q3"))[0] == "padding-leak"


def test_a_workspace_is_dangling_from_the_step_that_outgrows_it(planted):
    run = planted("workspace-grows-after-capture")
    assert run("q1s6").verdict == "pass"
    assert kinds(run("q1s202")) == ["dangling-pointer"]


def test_equal_launches_must_give_equal_bits_however_small_the_difference(planted):
    case = planted("stale-scale-outside-the-metadata")("q1s6_q1s9")
    assert [(f.kind, f.field) for f in case.findings] == [("output-mismatch", EQUAL_BITS)]


def test_so_must_the_pieces_of_a_piecewise_graph(start):
    case = start("stale-scale-between-the-pieces", "PIECEWISE", sizes=(4,))("q1s6_q2")
    assert [(f.kind, f.field) for f in case.findings] == [("output-mismatch", EQUAL_BITS)]


@pytest.mark.parametrize("change", ["harmless-frozen-scalar", "harmless-other-kernel-in-capture"])
def test_other_launches_may_round_differently(planted, change):
    run = planted(change)
    case = run("q1s6_q1s9")
    assert case.findings == () and "bits" in case.checks
    assert run.evidence.steps[-1].inspection.eager_rerun.worst.error > 0


def test_a_frozen_host_value_is_named_in_the_launch_and_in_the_metadata(planted):
    finding = planted("frozen-host-value")("q1s6_q1s9").findings[0]
    assert finding.kind == "frozen-launch"
    assert "max of aten.clamp.default is 1 in the graph and 9 now" in finding.message
    assert "max_seq_len of model.layers.0.self_attn.attn from 1 to 9" in finding.message


@pytest.mark.parametrize(
    ("patch", "kind"),
    [("nan-in-padding-rows", "padding-leak"), ("nan-in-the-null-block", "stray-write")],
)
def test_nan_that_reaches_no_real_row_is_a_hazard(planted, patch, kind):
    case = planted(patch)("q1s6_q1s9_q1s3")
    assert case.verdict == "pass"
    assert [(finding.kind, finding.hazard) for finding in case.findings] == [(kind, True)]


def test_a_compilation_that_a_capture_survives_is_a_hazard_with_its_source_line(planted):
    case = planted("compilation-in-a-capture")("q1s6")
    assert [(f.kind, f.hazard) for f in case.findings] == [("capture-failed", True)]
    assert "for planted_faults/special.py:" in case.findings[0].message


def test_only_what_a_server_would_compile_counts_against_the_recompile_limit(start):
    sizes = "q1,q1s2_q1,q1s3_q1s2_q1"
    graphed = start("two-compilations-at-most+repeats-compile-another-function", "FULL", sizes=(4,))
    assert graphed(sizes).verdict == graphed("q5,q1s6").verdict == "pass"
    # No graph is this large, so a server would compile for it too.
    assert kinds(graphed("q6,q1s7")) == ["crash"]


def test_a_sync_during_capture_names_its_source_line(planted):
    (finding,) = planted("sync-in-forward")("q1s6").findings
    assert finding.kind == "capture-failed"
    assert "It came from planted_faults/launches.py:" in finding.message
    assert 'int(a["cu_seqlens_q"].diff().max())' in finding.message


def test_a_cache_write_that_depends_on_padding_is_a_leak_though_no_row_changes(planted):
    run = planted("cache-write-depends-on-padding")
    assert run("decode 4").verdict == "pass"
    (finding, *_) = run("q1s6_q1s9_q1s3").findings
    assert (finding.kind, finding.field) == ("padding-leak", "padding rows")
    assert "token 5 of request 0 (block" in finding.message


def test_spare_states_that_a_new_request_leaves_unwritten_are_no_leak(start):
    assert start("", "NONE", setup="mamba-drafts")("q3").verdict == "pass"


@pytest.mark.parametrize("graphs", ["NONE", GRAPHS])
def test_a_kernel_that_does_not_repeat_is_a_hazard_and_forfeits_equal_bits(start, graphs):
    case = start("kernel-that-does-not-repeat", graphs, sizes=(4,))("q1s6")
    assert [(f.kind, f.hazard) for f in case.findings] == [("unrepeatable", True)]
    assert case.verdict == "pass" and "bits" not in case.checks


@pytest.mark.parametrize(
    "patch", ["rare-bits-in-the-step-itself", "rare-bits-in-two-poisoned-reruns"]
)
def test_so_is_one_that_seldom_does_not_wherever_its_chance_falls(planted, patch):
    case = planted(patch)("q1s6")
    assert (case.verdict, kinds(case)) == ("pass", ["unrepeatable"])


def test_a_request_that_does_not_repeat_hides_no_small_leak_in_another(planted):
    case = planted("small-leak-beside-a-request-that-does-not-repeat")("3q1s6")
    faults = {(f.kind, f.requests) for f in case.findings if not f.hazard}
    assert faults == {("padding-leak", (2,))}
    assert "unrepeatable" in kinds(case)


@pytest.mark.parametrize(
    "fault", ["stale-scale-outside-the-metadata", "scale-frozen-within-the-tolerance"]
)
def test_a_tiny_frozen_scale_does_not_hide_behind_launches_that_follow_the_bounds(planted, fault):
    case = planted(f"harmless-frozen-scalar+{fault}")("q1s6")
    assert case.verdict == "fail" and "equal bits" in [f.field for f in case.findings]


def test_each_rerun_shows_progress_so_that_many_slow_ones_are_no_hang(start):
    case = start("silent-rerun-raises", "NONE")("q1s6")
    assert (case.verdict, kinds(case)) == ("pass", ["unrepeatable"])


def test_a_fresh_capture_that_fails_waives_nothing(planted):
    case = planted("later-captures-fail")("q1s6")
    assert case.verdict == "error" and "afresh: no room for another graph" in case.reason


def test_an_eager_forward_that_replays_a_graph_is_found(planted):
    run = planted("forward-replays-its-own-graph")
    assert "eager execution" in [f.field for f in run("q1s6").findings if f.kind == "wrong-mode"]
    assert run.evidence.steps[-1].inspection.rerun_replayed
