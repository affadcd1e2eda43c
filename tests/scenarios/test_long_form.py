import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.core.step import Query
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.matrix import read_matrix
from cgcheck.planning.promised_mode import promised_mode
from cgcheck.planning.selection import names_engine
from cgcheck.scenarios.file import read_scenarios
from cgcheck.scenarios.long_form import RequestTable, long_form
from cgcheck.scenarios.scenario import Share
from cgcheck.scenarios.schedule import beyond_limits, schedule
from tests.samples import LIMITS, engine
from tests.seeded import given

ROWS = read_matrix(emulated=False).entries


@pytest.fixture
def read(tmp_path):
    def call(text):
        file = tmp_path / "mine.toml"
        file.write_text(f'[[scenario]]\nname = "mine"\n{text}')
        return read_scenarios(file)[0]

    return call


def test_a_group_acts_together_and_takes_its_accepted_counts_in_turn(read):
    made = read("""requests = { " All" = [4, 9, 2] }
        steps = [{ all = " Draft 3  accept 0 2" }, "Idle", { ALL = "decode" }]""")
    assert [query.rejected for query in made.steps[0].queries] == [3, 1, 3]
    assert made.steps[0].kind == "speculative" and not made.is_short
    assert made.steps[2].text == "q1s6_q1s13_q1s4"


def test_a_resumed_request_computes_all_that_it_had_again(read):
    made = read("""requests = { a = 5, b = 7 }
        steps = [{ b = "decode" }, { a = "decode", b = "preempt" }, { b = "resume" }]""")
    assert made.steps[1].preempted == (1,)
    assert made.steps[2].queries == (Query(1, 0, 9, decode=False),)


def test_a_shared_prefix_is_computed_once_and_before_it_is_needed(read):
    made = read("""requests = { b = { prefix = "a", shared = 16, context = 18 }, a = 20 }
        steps = [{ b = "decode", a = "decode" }]""")
    assert made.shares == (Share(0, 1, 16),)
    assert [turn.step.text for turn in schedule(made, LIMITS)] == ["q20", "q2s18", "q1s19_q1s21"]


@pytest.mark.parametrize(
    ("requests", "steps", "cause"),
    [
        ("a = 4", '{ b = "decode" }', "step 1: unknown request 'b'"),
        ("a = 4", '{ a = "decod" }', "unknown action 'decod'. The actions are"),
        ("a = 4", '"3q1s5"', 'a table, "idle" or a pause'),
        ("a = 4", "{}", "no request computes"),
        ("a = 0", '{ a = "decode" }', "cannot decode before"),
        ("a = -1", '{ a = "decode" }', "at least 0 tokens"),
        ("a = 4", '{ a = "prompt 0" }', "at least 1 token"),
        ("a = 4", '{ a = "draft 2 accept 3" }', "cannot accept 3 of 2"),
        ("a = 4", '{ a = "resume" }', "only after it was preempted"),
        ("a = 4, b = 4", '{ a = "decode", b = "preempt" }', "only after a step of its own"),
        ("a = 4, b = 4", '{ a = "decode" }', "no step names the request 'b'"),
        ("a = 4, A = 5", '{ a = "decode" }', "given twice"),
        ('a = 4, b = { prefix = "a", shared = 16 }', '{ b = "prompt 1" }', "has only 4 by then"),
        ('a = { prefix = "a", shared = 16 }', '{ a = "prompt 1" }', "no prefix of its own"),
    ],
)
def test_an_impossible_scenario_is_refused_with_its_place_and_cause(read, requests, steps, cause):
    with pytest.raises(BadInput, match=r"mine\.toml: scenario 1") as refusal:
        read(f"requests = {{ {requests} }}\nsteps = [{steps}]")
    assert cause in str(refusal.value)


actions = st.sampled_from(
    ["decode", "prompt 1", "prompt 5", "draft 2", "draft 3 accept 0 2", "preempt", "resume"]
)
steps = st.lists(st.dictionaries(st.sampled_from("abc"), actions, min_size=2), max_size=4)


@given(steps, st.integers(4, 6))
def test_an_accepted_scenario_never_skips_a_token_or_revives_a_request(steps, context):
    requests = {"a": 5, "b": [1, 3], "c": RequestTable("a", 4, context)}
    try:
        made = long_form("any", requests, [dict.fromkeys("abc", "prompt 2"), *steps])
    except BadInput:
        return
    assert beyond_limits(made, LIMITS) is None
    lengths, gone = {3: 4}, set()
    for turn in schedule(made, LIMITS):
        assert not gone & set(turn.step.preempted)
        lengths = {r: n for r, n in lengths.items() if r not in turn.step.preempted}
        for query in turn.step.queries:
            assert query.request not in gone and query.start == lengths.get(query.request, 0)
            lengths[query.request] = query.kept
        gone.update(turn.leaving)
    assert gone == set(lengths)


@given(st.text("draftcep 0139", max_size=20) | st.text(max_size=12))
def test_any_text_is_an_action_or_is_refused(text):
    try:
        made = long_form("any", {"a": 3}, [{"a": text}])
    except BadInput:
        return
    assert made.steps[0].queries[0].start == 3


def homes(scenario):
    return [row.setup for row in assign_scenarios(ROWS, [scenario]) if row.scenarios]


def test_a_scenario_runs_on_the_setups_that_have_what_it_needs(read):
    drafts = homes(read('requests.a = 4\nsteps = [{ a = "draft 2" }]'))
    assert drafts and all(setup.drafts >= 2 for setup in drafts)
    shared = """requests = { a = 20, b = { prefix = "a", shared = 16 } }
        steps = [{ a = "decode", b = "prompt 2" }]"""
    assert {setup.options["block_size"] for setup in homes(read(shared))} == {16}


def test_a_scenario_s_own_limits_and_options_make_a_setup_of_their_own(read):
    (setup,) = homes(
        read("""steps = ["q1s9k"]
        [scenario.engine]
        setup = "XQA"
        max_model_len = 10000
        capture_sizes = [3, 1]
        options.attention_config.flash_attn_version = 3""")
    )
    assert (setup.limits.max_model_len, setup.limits.capture_sizes) == (10000, (1, 3))
    assert set(setup.options["attention_config"]) == {"use_trtllm_attention", "flash_attn_version"}
    assert setup.name != "xqa" and names_engine("xqa/full", f"ANY/{setup.name}/FULL")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('requests.a = 4\nsteps = [{ a = "draft 9" }]', "no setup can run it.*9 drafts"),
        ('steps = [{ a = "decode" }]', "needs a `requests` table"),
        ('steps = ["q1"]\nengine.setup = "lama"', "Did you mean llama"),
        ('steps = ["q1"]\nengine.max_num_seq = 3', "Did you mean max_num_seqs"),
        ('steps = ["q1"]\nengine.max_num_seqs = 0', "from 1 to 4096"),
        ('steps = ["q1"]\nengine.options.enforce_eager = true', "sets the option"),
    ],
)
def test_an_engine_that_cannot_be_had_is_refused(read, text, cause):
    with pytest.raises(BadInput, match=cause):
        homes(read(text))


@pytest.mark.parametrize(
    ("action", "graph_support", "compiler", "promised"),
    [
        ("draft 3", "UNIFORM_BATCH", "none", "full"),
        ("draft 2", "UNIFORM_BATCH", "none", "piecewise"),
        ("prompt 4", "ALWAYS", "none", "piecewise"),
        ("draft 3", "UNIFORM_SINGLE_TOKEN_DECODE", "none", "eager"),
        ("draft 3", "UNIFORM_SINGLE_TOKEN_DECODE", "inductor", "piecewise"),
    ],
)
def test_only_a_full_set_of_drafts_is_promised_a_decode_graph(
    action, graph_support, compiler, promised
):
    spec = engine("FULL_AND_PIECEWISE")
    spec = replace(spec, setup=replace(spec.setup, drafts=3, compiler=compiler))
    step = long_form("any", {"a": [5, 6]}, [{"a": action}]).steps[0]
    assert promised_mode(spec, graph_support, [step]) == promised


@pytest.mark.parametrize(
    ("role", "drafts", "size", "seats", "promised"),
    [
        ("first draft", 3, 4, 5, "full"),
        ("first draft", 3, 4, 4, "eager"),
        ("first draft", 1, 2, 5, "eager"),
        ("later drafts", 3, 4, 5, "full"),
        ("later drafts", 3, 3, 5, "eager"),
    ],
)
def test_a_drafter_s_decode_graphs_go_by_max_num_seqs(role, drafts, size, seats, promised):
    spec = engine("FULL_AND_PIECEWISE")
    limits = replace(spec.setup.limits, max_num_seqs=seats, capture_sizes=(size,))
    spec = replace(spec, setup=replace(spec.setup, drafts=drafts, drafter={"a": 1}, limits=limits))
    first = role == "first draft"
    contexts, action = ([5], f"draft {drafts + 1}") if first else ([5] * seats, "decode")
    step = long_form("any", {"a": contexts}, [{"a": action}]).steps[0]
    assert promised_mode(spec, "ALWAYS", [step], role) == promised


def test_a_padded_prompt_ends_at_its_one_token_and_is_a_decode_only_on_a_context():
    requests = {"old": 17, "cached": RequestTable("old", 16), "new": 0}
    steps = [{"old": "draft 3", "cached": "prompt 1 pad 3"}, {"new": "prompt 1 pad 3"}]
    *_, cached, new = schedule(long_form("any", requests, steps), LIMITS)
    assert (cached.prompt_lengths, cached.step.uniform) == ({1: 17}, 4)
    assert (new.prompt_lengths, new.step.uniform) == ({2: 1}, None)
    with pytest.raises(BadInput, match="pads only a request that arrives"):
        long_form("any", {"a": 5}, [{"a": "prompt 1 pad 3"}])


@pytest.mark.parametrize(
    ("requests", "action", "promised"),
    [
        (2, "draft 3", "full"),
        (3, "draft 3", "piecewise"),
        (3, "draft 1", "full"),
        (2, "draft 2", "piecewise"),
        (4, "draft 1", "piecewise"),
        (4, "decode", "full"),
    ],
)
def test_each_number_of_drafts_has_graphs_up_to_its_widest_batch(requests, action, promised):
    spec = engine("FULL_AND_PIECEWISE")
    by_batch = {"num_speculative_tokens_per_batch_size": [[3, 3, 1], [1, 2, 5], [4, 9, 0]]}
    limits = replace(spec.setup.limits, capture_sizes=(16,))
    spec = replace(spec, setup=replace(spec.setup, drafts=3, speculation=by_batch, limits=limits))
    step = long_form("any", {"a": [5] * requests}, [{"a": action}]).steps[0]
    assert promised_mode(spec, "ALWAYS", [step]) == spec.mode_of(step) == promised
