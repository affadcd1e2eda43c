import pytest
from msgspec.structs import replace

from cgcheck.checks import judge
from cgcheck.checks.modes import wrong_mode
from cgcheck.core.evidence import (
    NOT_FINITE,
    CachePosition,
    EagerRerun,
    EngineFailure,
    Evidence,
    FreedMemory,
    Inspection,
    LaunchChange,
    Leak,
    RowError,
    TensorField,
)
from cgcheck.core.step import StepId
from tests.samples import FACTS, engine, evidence, step, view

GRID = LaunchChange("value", "attend", "the grid", "1", "2")
READ = ("attention_kernel",)


def kinds(found):
    return [finding.kind for finding in found]


def about_field(captured, live, read_by=READ, **flags):
    field = TensorField("layer 0", "seq_lens", captured, live, read_by, **flags)
    return judge(engine(), evidence(fields=(field,)))


def test_a_moved_tensor_that_a_graph_reads_is_named_with_both_addresses_and_its_kernel():
    (finding,) = about_field(view(0x1000), view(0x2000))
    assert finding.kind == "moved-pointer" and not finding.hazard
    assert finding.step == "step 1 of 1: 3q1s9, padded to 4 requests"
    for part in ("seq_lens of layer 0", "0x1000", "0x2000", "attention_kernel"):
        assert part in finding.message


def test_a_moved_tensor_that_no_graph_reads_is_not_a_finding():
    assert about_field(view(0x1000), view(0x2000), read_by=()) == []


def test_a_moved_copy_of_what_the_graph_still_gets_is_only_a_hazard():
    (finding,) = about_field(view(0x1000), view(0x2000), still_passed=True, still_equal=True)
    assert finding.hazard


DOUBTS = {
    "moved-pointer": {"fields": (TensorField("0", "plan", view(1), view(2), READ, doubtful=True),)},
    "changed-layout": {"fields": (TensorField("0", "plan", view(1), None, READ, doubtful=True),)},
    "dangling-pointer": {"freed": (FreedMemory(0x1000, 8, "copy", doubtful=True),)},
}


@pytest.mark.parametrize("kind", DOUBTS)
def test_an_address_that_may_be_a_leftover_is_a_hazard_until_the_graph_goes_wrong(kind):
    def first(failure=None, **changes):
        finding = judge(engine(), Evidence(FACTS, [step(**DOUBTS[kind], **changes)], failure))[0]
        return finding.kind, finding.hazard

    wrong = (RowError(0, 8, 1.0),)
    assert first() == (kind, True)
    assert first(inspection=Inspection(nonfinite_padding_rows=1)) == (kind, True)
    assert first(against_reference=wrong) == ("reference-mismatch", False)
    assert first(against_eager=wrong) == (kind, False)
    assert first(EngineFailure("crash", "step 1 of 1", "an illegal access")) == (kind, False)


@pytest.mark.parametrize(
    "live",
    [view(shape=(4, 8), stride=(8, 1)), view(shape=(4, 16), stride=(16, 1), dtype="int64"), None],
    ids=["stride", "dtype", "type"],
)
def test_another_layout_at_the_captured_address_is_a_finding(live):
    assert kinds(about_field(view(shape=(4, 16), stride=(16, 1)), live)) == ["changed-layout"]


def test_a_shorter_slice_of_the_same_buffer_is_not_a_changed_layout():
    captured = view(shape=(4, 16), stride=(16, 1))
    assert about_field(captured, view(shape=(3, 2), stride=(16, 1))) == []


@pytest.mark.parametrize(
    ("error", "wrong"), [(0.029, False), (0.031, True), (NOT_FINITE, True), (float("nan"), True)]
)
def test_a_row_may_be_off_by_three_times_the_noise(error, wrong):
    rows = (RowError(0, 8, 0.001), RowError(2, 8, error))
    found = judge(engine(), evidence(against_eager=rows, against_reference=rows))
    assert kinds(found) == (["output-mismatch", "reference-mismatch"] if wrong else [])
    assert all("request 2, token 8" in finding.message for finding in found)


@pytest.mark.parametrize(
    ("dispatched", "replayed"), [("eager", ()), ("full", ()), ("piecewise", ("piecewise",))]
)
def test_a_full_step_must_have_replayed_a_full_graph(dispatched, replayed):
    found = judge(engine(), evidence(dispatched=dispatched, replayed=replayed))
    assert kinds(found) == ["wrong-mode"]


@pytest.mark.parametrize(
    ("role", "has_pieces", "wrong"),
    [("first draft", False, False), ("first draft", True, True), ("target", False, True)],
)
def test_only_a_drafter_that_was_never_cut_into_pieces_may_replay_none(role, has_pieces, wrong):
    facts = replace(FACTS, drafter=replace(FACTS.drafter, has_pieces=has_pieces))
    padded = step("q3", id=StepId(1, 1, role=role), dispatched="piecewise", replayed=())
    assert kinds(wrong_mode(engine("PIECEWISE"), facts, padded)) == ["wrong-mode"] * wrong


@pytest.mark.parametrize(
    ("batch", "mode", "replayed"), [("q1s9_q3", "piecewise", ("piecewise",)), ("q17", "eager", ())]
)
def test_a_step_that_no_full_graph_fits_rightly_runs_otherwise(batch, mode, replayed):
    facts = replace(FACTS, graph_support="UNIFORM_BATCH", resolved_graphs="FULL_AND_PIECEWISE")
    seen = Evidence(facts, [step(batch, dispatched=mode, replayed=replayed)])
    assert judge(engine("FULL_AND_PIECEWISE"), seen) == []


def test_the_cause_comes_before_the_crash_and_is_told_once():
    moved = step(fields=(TensorField("layer 0", "seq_lens", view(1), view(2), READ),))
    seen = Evidence(FACTS, [moved, moved], EngineFailure("crash", "step 2 of 2", "illegal access"))
    assert kinds(judge(engine(), seen)) == ["moved-pointer", "crash"]


def inspected(**seen):
    return kinds(judge(engine(), evidence(inspection=Inspection(**seen))))


@pytest.mark.parametrize(
    ("error", "repeatable", "found"),
    [(1e-7, True, ["padding-leak"]), (0.02, False, []), (0.04, False, ["padding-leak"])],
)
def test_poison_may_change_no_bit_unless_the_kernels_are_not_repeatable(error, repeatable, found):
    leak = Leak(("unused cache",), RowError(0, 8, error), repeatable)
    assert inspected(leaks=(leak,)) == found


@pytest.mark.parametrize(
    ("error", "found"), [(0.02, []), (0.04, ["frozen-launch", "output-mismatch"])]
)
def test_a_frozen_launch_is_reported_only_as_the_cause_of_wrong_rows(error, found):
    assert inspected(eager_rerun=EagerRerun(RowError(0, 8, error), 0, None, (GRID,))) == found


@pytest.mark.parametrize(("error", "found"), [(0, ["stray-write"]), (1, ["output-mismatch"])])
def test_wrong_cache_values_that_follow_from_wrong_rows_are_not_given_as_the_cause(error, found):
    assert (
        inspected(
            eager_rerun=EagerRerun(RowError(0, 8, error), 1, CachePosition("layer 1", 3, 0, 8))
        )
        == found
    )


def test_other_launches_are_blamed_only_where_no_address_explains_the_rows():
    eager_rerun = EagerRerun(RowError(0, 8, 1.0), 0.0, None, (GRID,))
    moved = TensorField("layer 0", "seq_lens", view(0x1000), view(0x2000), READ)
    for fields, cause in (((), "frozen-launch"), ((moved,), "moved-pointer")):
        found = judge(
            engine(), evidence(fields=fields, inspection=Inspection(eager_rerun=eager_rerun))
        )
        assert kinds(found) == [cause, "output-mismatch"]


def test_a_graph_is_held_closer_to_eager_execution_than_to_transformers():
    rows, quantized = (RowError(0, 8, 0.17),), replace(FACTS, noise=0.08, eager_noise=0.04)
    seen = Evidence(quantized, [step(against_eager=rows, against_reference=rows)])
    assert kinds(judge(engine(), seen)) == ["output-mismatch"]


def test_a_leak_into_the_cache_alone_names_the_slot():
    leak = Leak(("padding rows",), RowError(0, 8, 0), True, 1e-3, CachePosition("layer 1", 3, 0, 8))
    (finding,) = judge(engine(), evidence(inspection=Inspection(leaks=(leak,))))
    assert "padding rows, token 8 of request 0 (block 3 of layer 1) changes by" in finding.message


@pytest.mark.parametrize(
    ("recurrent", "backends", "wrong"),
    [
        (None, "ANY ANY", False),
        (None, "ANY OTHER", True),
        ("ANY", "ANY OTHER", False),
        ("ANY", "OTHER", True),
    ],
)
def test_every_attention_layer_and_some_recurrent_one_must_run_the_named_backend(
    recurrent, backends, wrong
):
    spec = replace(engine(), setup=replace(engine().setup, recurrent=recurrent))
    facts = replace(FACTS, backends={f"layer {n}": name for n, name in enumerate(backends.split())})
    assert kinds(judge(spec, Evidence(facts, [step()]))) == ["wrong-backend"] * wrong


@pytest.mark.parametrize(("other", "wrong"), [("B", True), ("ANY", False)])
def test_a_model_that_picks_its_backends_needs_the_named_one_in_some_layer(other, wrong):
    spec = replace(engine(), backend="ANY", setup=replace(engine().setup, fixed_backends=("ANY",)))
    facts = replace(FACTS, backends={"layer 0": "A", "layer 1": other})
    assert kinds(judge(spec, Evidence(facts, [step()]))) == ["wrong-backend"] * wrong


@pytest.mark.parametrize(("selects_beyond", "wrong"), [(9, True), (8, False)])
def test_the_noise_of_a_sparse_selection_excuses_no_step_that_selects_all(selects_beyond, wrong):
    facts = replace(FACTS, solo_noise=0.01, selection_noise=0.09, selects_beyond=selects_beyond)
    rows = (RowError(0, 8, 0.1),)
    seen = Evidence(facts, [step(against_eager=rows, against_solo=rows)])
    assert kinds(judge(engine(), seen)) == ["output-mismatch", "reference-mismatch"] * wrong


def test_a_cache_that_is_audited_only_by_blocks_is_a_hazard():
    (finding,) = judge(engine(), Evidence(replace(FACTS, unknown_layouts=("layer 3",)), [step()]))
    assert finding.hazard and "layer 3" in finding.message


def test_a_request_whose_prefix_vllm_only_approximates_is_judged_by_eager_execution_alone():
    wrong = (RowError(0, 8, 0.8),)
    assert judge(engine(), evidence(against_reference=wrong, approximated=(0,))) == []
    others = judge(engine(), evidence(against_reference=wrong, approximated=(1,)))
    eagerly = judge(engine(), evidence(against_eager=wrong, approximated=(0,)))
    assert kinds(others + eagerly) == ["reference-mismatch", "output-mismatch"]
