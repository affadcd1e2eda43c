from hypothesis import strategies as st

from cgcheck.scenarios.prefills import MOST_ALONE, prefills
from tests.samples import LIMITS
from tests.seeded import given

LENGTHS = st.lists(st.integers(1, LIMITS.max_model_len), min_size=1, max_size=60)


@given(LENGTHS, st.booleans())
def test_each_request_is_prefilled_once_from_its_start_within_the_limits(lengths, together):
    reached = [0] * len(lengths)
    for step in prefills(dict(enumerate(lengths)), LIMITS, together).steps:
        assert step.tokens <= LIMITS.max_num_batched_tokens
        assert len(step.queries) <= (LIMITS.max_num_seqs if together else 1)
        for query in step.queries:
            assert query.start == reached[query.request] and not query.decode
            reached[query.request] = query.end
    assert reached == lengths


def test_only_a_wide_batch_shares_steps_and_some_of_its_requests_are_still_alone():
    def widths(requests):
        steps = prefills(dict.fromkeys(range(requests), 3), LIMITS, together=True).steps
        return [len(step.queries) for step in steps]

    assert widths(MOST_ALONE) == [1] * MOST_ALONE
    assert widths(128) == [1] * MOST_ALONE + [8] * 15
