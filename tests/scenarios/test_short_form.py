import pytest
from hypothesis import strategies as st

from cgcheck.core.errors import BadInput
from cgcheck.core.step import Query, Step, StepId
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.grammar import parse_batch
from cgcheck.scenarios.scenario import short_form, slug_of
from cgcheck.scenarios.schedule import beyond_limits, schedule
from tests.samples import LIMITS
from tests.seeded import given

shapes = st.builds(lambda q, context: (q, q + context), st.integers(1, 4), st.integers(0, 6))
batches = st.lists(shapes, min_size=1, max_size=6)


def format_batch(batch):
    return Step(tuple(Query(0, end - count, count, False) for count, end in batch)).text


def scenario(text):
    return short_form(None, text.split(","))


def test_the_grammar_has_counts_kilos_and_any_letter_case():
    assert parse_batch(" 2Q1s1K _ q30 ") == [(1, 1024), (1, 1024), (30, 30)]


@given(batches)
def test_a_formatted_batch_parses_to_itself(batch):
    assert parse_batch(format_batch(batch)) == batch


@given(st.text("qsk_0129 -", max_size=12) | st.text(max_size=12))
def test_any_text_is_a_valid_batch_or_is_refused(text):
    try:
        batch = parse_batch(text)
    except BadInput:
        return
    assert batch and all(1 <= query <= sequence for query, sequence in batch)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3x1", "as in 3q1s200"),
        ("q1,", "malformed"),
        ("0q1", "at least 1"),
        ("q9s3", "at least the query"),
        ("999999999q1", "more than 4096"),
        ("q1,idle", "must be a batch"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        scenario(text)


def test_a_name_has_one_id_however_its_accents_are_encoded():
    assert slug_of("Goe\N{COMBINING DIAERESIS}l") == slug_of("Go\xebl") == "go\xebl"


def test_a_request_continues_the_oldest_one_of_its_length():
    steps = scenario("2q1s40_q1s7,q1s8_q1s41_q1s90").steps
    assert [query.request for query in steps[1].queries] == [2, 0, 3]


@pytest.mark.parametrize(
    ("text", "kind"), [("3q1s9", "decode"), ("q1s9_q1", "mixed"), ("2q1_q4s9", "prefill")]
)
def test_only_one_token_on_a_context_is_a_decode(text, kind):
    assert scenario(text).steps[0].kind == kind


@given(st.lists(batches, min_size=1, max_size=5))
def test_a_schedule_computes_each_token_once_and_nothing_between_the_steps(steps):
    made = short_form(None, [format_batch(batch) for batch in steps])
    turns = schedule(made, LIMITS)
    assert tuple(turn.step for turn in turns[-len(steps) :]) == made.steps
    lengths, gone = {}, set()
    for turn in turns:
        assert turn.step.tokens <= LIMITS.max_num_batched_tokens
        for query in turn.step.queries:
            assert query.request not in gone and query.start == lengths.get(query.request, 0)
            lengths[query.request] = query.end
        gone.update(turn.leaving)
    assert gone == set(lengths)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("9q1s4", "max_num_seqs is 8"),
        ("5q1s4,5q1s9", "max_num_seqs is 8"),
        ("q1s129", "max_model_len is 128"),
        ("q65", "max_num_batched_tokens is 64"),
        ("5q1s120", "cache_tokens is 512"),
    ],
)
def test_a_scenario_beyond_a_limit_is_refused_by_the_name_of_that_limit(text, limit):
    assert limit in beyond_limits(scenario(text), LIMITS)


@pytest.mark.parametrize("profile", ["gate", "nightly"])
@pytest.mark.parametrize("emulated", [False, True])
def test_the_matrix_s_scenarios_fit_its_engines_and_end_in_a_graph(emulated, profile):
    matrix = read_matrix(emulated, profile)
    assert len({s.slug for s in matrix.scenarios}) == len(matrix.scenarios)
    in_a_graph = {
        each.name
        for row in assign_scenarios(matrix.entries, matrix.scenarios)
        for each in row.scenarios
        if each.steps[-1].tokens <= max(row.setup.limits.capture_sizes)
    }
    assert in_a_graph == {each.name for each in matrix.scenarios}


def test_the_gpu_matrix_has_batches_under_at_and_above_each_captured_size():
    matrix = read_matrix(emulated=False)
    limits = matrix.entries[0].setup.limits
    last = [each.steps[-1] for each in matrix.scenarios]
    around = {size + shift for size in limits.capture_sizes for shift in (-1, 0, 1)} - {0}
    decodes = {step.tokens for step in last if step.kind == "decode"}
    others = {step.tokens for step in last if step.kind in ("mixed", "prefill")}
    assert {n for n in around if n <= limits.max_num_seqs} | set(range(1, 10)) <= decodes
    assert {n for n in around if n <= max(limits.capture_sizes)} <= others


@pytest.mark.parametrize(
    ("step", "label"),
    [
        (StepId(1, 2, context=True), "context 1 of 2"),
        (StepId(2, 2, role="first draft"), "step 2 of 2, the drafter's first draft"),
        (
            StepId(1, 1, False, "later drafts", 1, 0),
            "step 1 of 1, drafter 1's later drafts, rank 0",
        ),
    ],
)
def test_a_step_s_label_names_its_drafter_and_its_rank(step, label):
    assert step.label == label
