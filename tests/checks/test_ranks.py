"""What the checks make of the evidence of several ranks."""

import pytest
from msgspec.structs import replace

from cgcheck.checks import judge
from cgcheck.core.evidence import RUNNER, Evidence, RowError, TensorField
from cgcheck.core.step import Step, StepId
from cgcheck.planning.promised_mode import promised_mode
from cgcheck.scenarios.placement import last_batches
from cgcheck.scenarios.scenario import short_form
from tests.samples import FACTS, engine, inspection, step, view

WRONG = (RowError(0, 8, 0.9),)


def with_ranks(graphs="FULL", **options):
    plain = engine(graphs)
    return replace(plain, setup=replace(plain.setup, options=options))


def judged(first, second):
    steps = [step(id=StepId(1, 1, rank=n), **changes) for n, changes in enumerate((first, second))]
    return judge(with_ranks(tensor_parallel_size=2), Evidence(FACTS, steps))


@pytest.mark.parametrize(
    ("batches", "promised"),
    [
        ("3q1s9|q1s4", "full"),
        ("idle|q1s4", "full"),
        ("3q1s9|q5", "piecewise"),
        ("q1s9|q17", "eager"),
        ("8q1s9|8q1s9", "full"),
    ],
)
def test_data_parallel_ranks_are_promised_the_lowest_mode_of_any(batches, promised):
    spec = with_ranks("FULL_AND_PIECEWISE", data_parallel_size=2)
    assert promised_mode(spec, "ALWAYS", last_batches(short_form(None, [batches]), 2)) == promised


@pytest.mark.parametrize(("batch", "promised"), [("q32", "piecewise"), ("q40", "eager")])
def test_a_prompt_that_ranks_share_out_needs_a_graph_for_one_rank_s_rows(batch, promised):
    spec = with_ranks("PIECEWISE", prefill_context_parallel_size=2)
    assert promised_mode(spec, "ALWAYS", short_form(None, [batch]).steps) == promised


def test_a_rank_whose_peer_has_stopped_is_held_to_no_mode():
    alone = step(id=StepId(1, 1, rank=0), dispatched="eager", replayed=())
    spec = with_ranks(data_parallel_size=2)
    assert judge(spec, Evidence(FACTS, [alone])) == []
    beside_its_peer = replace(alone, batches=(alone.step, Step(())))
    assert [f.kind for f in judge(spec, Evidence(FACTS, [beside_its_peer]))] == ["wrong-mode"]


def test_ranks_that_replay_graphs_of_different_sizes_fail_and_the_smaller_is_named():
    assert judged({}, {}) == []
    (finding,) = judged({"padded_tokens": 8}, {})
    assert (finding.kind, finding.ranks) == ("wrong-mode", (1,))
    assert "rank 0 has 8, rank 1 has 4" in finding.message


def test_what_all_ranks_have_is_one_finding_that_names_them_all():
    (finding,) = judged({"against_eager": WRONG}, {"against_eager": WRONG})
    assert finding.ranks == (0, 1) and "ranks 0 and 1" in finding.message


def test_wrong_rows_are_laid_on_the_rank_whose_graph_is_enough_for_them():
    both = {"against_eager": WRONG, "inspection": inspection(wrong_graphs=(1,))}
    (finding,) = judged(both, both)
    assert finding.ranks == (1,) and "rank 1" in finding.step


@pytest.mark.parametrize(("read_by", "hazard"), [(("attend",), False), ((), True)])
def test_a_padding_request_with_an_old_length_fails_if_a_graph_reads_it(read_by, hazard):
    lengths = TensorField(RUNNER, "dcp_local_seq_lens", view(), view(), read_by)
    stale = inspection(stale_lengths=(lengths.name,))
    (finding,) = judged({}, {"fields": (lengths,), "inspection": stale})
    assert (finding.kind, finding.hazard, finding.ranks) == ("padding-leak", hazard, (1,))
