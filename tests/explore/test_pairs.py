"""Features, the combinations that aim at their pairs, and the record of those that have run."""

import itertools
from random import Random

import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges, changed_setup
from cgcheck.core.errors import BadInput
from cgcheck.core.features import FEATURES, can_have, features_of
from cgcheck.core.spec import EngineSpec
from cgcheck.core.survey import Environment
from cgcheck.explore.minimize import simpler_engines
from cgcheck.explore.pair_record import Record, Refusal, pairs_in, refusals_in
from cgcheck.explore.pairs import GRAPHS, base_of, combinations, offered, pairs_of
from cgcheck.explore.variant import Variant
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.file import read_scenarios, scenario_file
from cgcheck.scenarios.scenario import short_form
from tests.engines import MATRIX, SETUPS
from tests.seeded import given

GPU = read_matrix(emulated=False, profile="nightly")
BASES = [
    base_of(EngineSpec(backend, SETUPS[name], "NONE"), GRAPHS, MATRIX.explore.features)
    for backend, name in [("A", "llama"), ("B", "llama"), ("A", "experts"), ("C", "linear")]
]


def variant_of(combination):
    base, added = combination
    (graphs,) = set(added) & set(GRAPHS)
    features = tuple(name for name in added if name != graphs)
    return Variant(base.engine, "ALWAYS", EngineChanges(features=features, graphs=graphs))


def rounds_to_cover(wanted, ran=(), refusals=None):
    left = set(wanted)
    for count, each in enumerate(combinations(Random(0), BASES, ran, refusals or {}), 1):
        left -= pairs_of(variant_of(each).spec)
        if not left or count > len(wanted):
            return count


@given(st.sampled_from(GPU.entries), st.sampled_from(GPU.explore.features))
def test_a_setup_has_the_feature_that_it_was_given_and_keeps_its_others(entry, name):
    if can_have(entry.setup, [name]):
        changed = changed_setup(entry.setup, EngineChanges(features=(name,)))
        assert features_of(changed) == features_of(entry.setup) | {FEATURES[name].kind: name}
        assert changed.name.startswith(f"{entry.setup.name}+{name}+")


@pytest.mark.parametrize(
    ("setup", "name", "fits"),
    [
        ("encoder", "int8", False),
        ("pooling", "int8", True),
        ("fast-prefill", "int8", False),
        ("fast-prefill", "invariant", False),
        ("fast-prefill", "fp8", True),
    ],
)
def test_a_setup_gets_no_cache_that_it_cannot_have_or_that_nothing_can_judge(setup, name, fits):
    assert can_have(SETUPS[setup], [name]) == fits


def test_each_feature_that_a_gpu_explores_fits_some_setup():
    explored = set(GPU.explore.features)
    assert set(FEATURES) > explored > set(MATRIX.explore.features)
    assert all(any(can_have(e.setup, [name]) for e in GPU.entries) for name in explored)


def test_all_pairs_take_a_few_rounds_and_a_missing_one_comes_first():
    pairs = set(offered(BASES, {}))
    assert len(pairs) > 250 and rounds_to_cover(pairs) < len(pairs) / 4
    missing = {("eagle3", "int8")}
    assert rounds_to_cover(missing, ran=pairs - missing) == 1


def test_what_is_turned_down_is_not_drawn_again_and_counts_only_where_another_base_may_take_it():
    refusals = {"A/llama": [frozenset({"lora"})], "B/llama": [frozenset({"lora", "tp2"})]}
    pairs = offered(BASES[:2], refusals)
    assert ("B", "lora") in pairs and not {("A", "lora"), ("lora", "tp2")} & set(pairs)
    for base, added in itertools.islice(combinations(Random(1), BASES[:2], (), refusals), 100):
        assert not refusals[base.id][0] <= set(added)


def test_the_record_gathers_runs_and_shows_a_seed_what_it_first_saw(monkeypatch, tmp_path):
    monkeypatch.setenv("CGCHECK_CACHE", str(tmp_path))
    machine = Environment("NVIDIA H200/x", "0.35.0")
    one, beside = Record(machine), Record(machine)
    one.add(1, {("a", "b")}, {Refusal("A/llama", ("lora",), "no")})
    beside.add(2, {("a", "b"), ("a", "c")}, set())
    one.add(1, {("a", "d")}, set())
    later = Record(machine)
    assert [len(pairs_in(later.before(seed))) for seed in (1, 2, 3)] == [0, 1, 3]
    assert refusals_in(later.entries) == {"A/llama": {frozenset({"lora"})}}
    assert not Record(replace(machine, vllm="0.34.0")).entries
    later.file.write_bytes(later.file.read_bytes()[:20])
    assert not Record(machine).entries


def test_a_saved_scenario_brings_its_features_and_its_graph_mode(tmp_path):
    changes = EngineChanges(features=("eagle3", "lora"), graphs="FULL_DECODE_ONLY")
    variant = Variant(EngineSpec("A", SETUPS["window"], "FULL"), "ALWAYS", changes)
    text = scenario_file([variant.pinned(short_form("mine", ["q1s9"]))])
    (tmp_path / "a.toml").write_text(text.replace("lora", " LoRA"))
    (entry,) = (
        e
        for e in assign_scenarios(MATRIX.entries, read_scenarios(tmp_path / "a.toml"))
        if e.scenarios
    )
    assert (entry.setup, entry.graphs) == (variant.spec.setup, ("FULL_DECODE_ONLY",))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('features = ["egle3"]', "Did you mean eagle3"),
        ('features = ["tp2", "dp2"]', "two of one kind"),
        ('setup = "drafts", features = ["eagle"]', "since it has drafts"),
        ('setup = "linear", features = ["lora"]', "Transformers builds"),
    ],
)
def test_a_feature_that_cannot_be_had_is_refused_by_name(tmp_path, table, cause):
    text = f'[[scenario]]\nname = "a"\nsteps = ["q1"]\nengine = {{ {table} }}'
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(BadInput, match=cause):
        assign_scenarios(MATRIX.entries, read_scenarios(tmp_path / "a.toml"))


def test_shrinking_tries_to_do_without_each_feature():
    changes = EngineChanges(features=("eagle", "int8", "tp2"))
    variant = Variant(EngineSpec("A", SETUPS["llama"], "NONE"), "ALWAYS", changes)
    tried = {v.changes.features for v, _ in simpler_engines(variant, short_form(None, ["q1s9"]))}
    assert tried == {(), *itertools.combinations(changes.features, 2)}
