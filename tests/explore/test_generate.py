"""The engines and scenarios that `cgcheck explore` generates, and the files that it writes."""

import datetime
from random import Random

import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.evidence import EngineFacts, Evidence, StepEvidence
from cgcheck.core.finding import Finding
from cgcheck.core.spec import EngineSpec
from cgcheck.core.step import StepId
from cgcheck.core.survey import AcceptedSetup, Backend, Environment, Survey
from cgcheck.explore.coverage import Coverage
from cgcheck.explore.generate import generate
from cgcheck.explore.random_limits import varied
from cgcheck.explore.trials import Trial
from cgcheck.explore.variant import Variant
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.cases import cross
from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.drawing.random_script import draw_script
from cgcheck.scenarios.file import read_scenarios, scenario_file
from cgcheck.scenarios.placement import placement
from cgcheck.scenarios.scenario import short_form
from cgcheck.scenarios.schedule import beyond_limits, schedule
from cgcheck.scenarios.script import joined, script_of
from tests.samples import case
from tests.seeded import given

MATRICES = [read_matrix(emulated, "nightly") for emulated in (False, True)]
SEEDS = st.integers(0, 1 << 30)
PLAIN = EngineChanges()


def drawn(seed, fixed=PLAIN, matrix=None):
    rng = Random(seed)
    matrix = matrix or rng.choice(MATRICES)
    row = rng.choice(matrix.entries)
    base = EngineSpec("ANY", row.setup, rng.choice(row.graphs))
    target = varied(rng, Variant(base, "ALWAYS", PLAIN), matrix.explore, fixed)
    return rng, row, target, generate(rng, target, [16], matrix.explore.steps_a_scenario)


@given(SEEDS)
def test_a_story_stays_within_the_limits_and_does_only_what_vllm_s_scheduler_would(seed):
    rng, _, target, _ = drawn(seed)
    limits = target.spec.setup.limits
    script = draw_script(rng, target.spec.setup, [16], 16)
    while script.steps and not script.steps[-1]:
        script.steps.pop()
    if not script.steps:
        return
    scenario = script.scenario()
    assert beyond_limits(scenario, limits) is None
    decoding, lost, lengths = set(), {}, {}
    for step in scenario.steps:
        decoding -= set(step.preempted)
        lost |= {request: lengths[request] for request in step.preempted}
        for query in step.queries:
            assert query.end < limits.max_model_len and query.drafts <= target.spec.setup.drafts
            if query.decode:
                assert query.start + query.placeholders > lost.get(query.request, 0)
                decoding.add(query.request)
            assert query.decode == (query.request in decoding)
            lengths[query.request] = query.kept


def test_a_pooling_model_s_scenario_never_has_more_live_requests_than_the_engine():
    setup = next(row.setup for row in MATRICES[0].entries if row.setup.name == "pooling")
    setup = replace(setup, limits=replace(setup.limits, max_num_seqs=3))
    made = (draw_script(Random(seed), setup, [16], 16).scenario() for seed in range(200))
    assert not any(beyond_limits(scenario, setup.limits) for scenario in made if scenario)


@given(SEEDS)
def test_a_saved_scenario_is_a_case_of_the_same_engine_with_the_same_steps(tmp_path_factory, seed):
    _, row, target, scenario = drawn(seed)
    file = tmp_path_factory.getbasetemp() / "saved.toml"
    file.write_text(scenario_file([target.pinned(scenario)]))
    (read,) = read_scenarios(file)
    assert read == target.pinned(scenario)
    row = replace(row, only=(), graphs=(target.base.graphs,))
    rows = assign_scenarios([row], [read], asked={read.slug})
    accepted = tuple(AcceptedSetup(each.setup.name, "ALWAYS", True) for each in rows)
    (planned,) = cross(rows, Survey(Environment(""), (Backend("ANY", accepted),)), ())
    assert (planned.engine, planned.unsupported) == (target.spec, None)


@given(st.text(st.characters(codec="utf-8")), st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_text_and_value_of_a_user_s_options_is_written_as_it_was(tmp_path_factory, text, key):
    values = [text, True, 1.5, float("inf"), -3, datetime.date(2020, 1, 2), {key: []}]
    scenario = replace(short_form("a", ["q1"]), engine=EngineChanges(options={"one": values}))
    file = tmp_path_factory.getbasetemp() / "options.toml"
    file.write_bytes(scenario_file([scenario]).encode())
    assert read_scenarios(file) == [scenario]


@pytest.mark.parametrize("matrix", MATRICES)
def test_every_scenario_of_the_matrix_survives_as_a_script_and_as_a_file(matrix, tmp_path):
    (tmp_path / "all.toml").write_text(scenario_file(matrix.scenarios))
    assert tuple(read_scenarios(tmp_path / "all.toml")) == matrix.scenarios
    for scenario in matrix.scenarios:
        assert script_of(scenario).scenario().text == scenario.text


@given(SEEDS)
def test_joined_scenarios_fit_their_engine_and_keep_every_batch(seed):
    rng, _, target, first = drawn(seed)
    limits, second = target.spec.setup.limits, generate(rng, target, [16], 6)
    whole = joined([first, second], limits).scenario()
    turns = [turn for part in (first, second) for turn in schedule(part, limits)]
    assert [step.text for step in whole.steps] == [turn.step.text for turn in turns]
    assert target.takes(whole)


def test_a_seed_gives_the_same_engine_and_scenario_and_another_seed_does_not():
    assert drawn(7)[2:] == drawn(7)[2:] != drawn(8)[2:]


@pytest.mark.parametrize(("name", "most"), [("multi-mtp", 3), ("lilicorr", 3), ("eagle3", 4)])
def test_a_drafter_gets_no_more_drafts_than_its_checkpoint_takes(name, most):
    (row,) = (row for row in MATRICES[0].entries if row.setup.name == name)
    plain = Variant(EngineSpec("ANY", row.setup, "FULL"), "ALWAYS", PLAIN)
    engines = (varied(Random(seed), plain, MATRICES[0].explore, PLAIN) for seed in range(100))
    assert max(each.spec.setup.drafts for each in engines) == most


@given(SEEDS)
def test_what_the_user_has_fixed_is_not_varied(seed):
    changes = drawn(seed, EngineChanges(max_model_len=8192, drafts=3))[2].changes
    assert (changes.max_model_len, changes.drafts) == (0, None) and changes.max_num_seqs


@given(SEEDS)
def test_a_model_whose_prompts_are_never_split_gets_a_step_for_its_longest(seed):
    whole = [row for row in MATRICES[0].entries if row.setup.kind.whole_prompts]
    limits = drawn(seed, matrix=replace(MATRICES[0], entries=whole))[2].spec.setup.limits
    assert limits.max_model_len <= limits.max_num_batched_tokens


def covered(target, scenario, *findings):
    ranks = target.spec.setup.ranks.data
    homes = placement(scenario, ranks)
    steps = [
        StepEvidence(StepId(1), step, "full", (), 0, 4, batches=step.split(homes, ranks))
        for step in scenario.steps
    ]
    evidence = Evidence(EngineFacts("ALWAYS", "FULL", 0.1, block_sizes=(16,)), steps)
    return Trial(target, (scenario,), evidence, case(findings=findings), (), False)


@pytest.mark.parametrize("matrix", MATRICES)
def test_a_few_hundred_scenarios_reach_every_edge(matrix):
    coverage = Coverage()
    for seed in range(400):
        coverage.add(covered(*drawn(seed, matrix=matrix)[2:]))
    assert len(+coverage.edges) == len(coverage.edges) == 22


def test_coverage_counts_only_what_a_scenario_has():
    target = Variant(EngineSpec("ANY", MATRICES[1].entries[0].setup, "FULL"), "ALWAYS", PLAIN)
    coverage = Coverage()
    coverage.add(covered(target, short_form(None, ["q1s16_q1s4", "idle", "q1s5", "q1s17_q6"])))
    assert coverage.steps == 4 and +coverage.edges == {
        "decodes alone": 2,
        "decodes beside prompts": 1,
        "idle": 1,
        "padding": 2,
        "a captured size exactly": 2,
        "one token above a captured size": 1,
        "a block filled or begun": 2,
        "a request that sits out": 1,
        "an arrival after blocks were freed": 1,
    }


def test_hazards_of_one_kind_are_counted_apart_by_what_they_are_about():
    rows, block = (Finding("stray-write", "", hazard=True, field=name) for name in "ab")
    coverage = Coverage()
    for findings in [(rows, block), (rows,)]:
        coverage.add(covered(*drawn(0)[2:], *findings))
    counts = {name.partition(" ")[2]: count for name, count in coverage.hazards.items()}
    assert counts == {"stray-write (a)": 2, "stray-write (b)": 1}


@given(SEEDS)
def test_a_story_shares_only_whole_blocks_of_every_cache_group(seed):
    sharing = next(row.setup for row in MATRICES[0].entries if row.setup.prefix_block == 16)
    script = draw_script(Random(seed), sharing, [16, 48], 16)
    assert not any(share.tokens % 48 for share in script.shares)
