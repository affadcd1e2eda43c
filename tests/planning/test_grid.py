"""What a backend gets beyond its setups' own engines."""

import pytest

from cgcheck.core.features import features_of, with_features
from cgcheck.core.files import read_toml
from cgcheck.core.spec import EngineSpec
from cgcheck.core.survey import AcceptedSetup, Backend, Environment, Picks, Survey
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.cases import cross, select
from cgcheck.planning.grid import likely_home
from cgcheck.planning.matrix import PAIRS, PairCover, read_matrix, setup_of_model
from cgcheck.planning.selection import Selection
from tests.pair_cover import BASES, every_pair, family_of, pairs_of, stopping_bug
from tests.results.test_baselines import RUNS, planned_cases


@pytest.fixture(scope="module")
def entries():
    matrices = {profile: read_matrix(False, profile) for profile in ("gate", "nightly")}
    return {name: assign_scenarios(m.entries, m.scenarios) for name, m in matrices.items()}


def cases_of_a_backend(entries, support, *setups, from_plugin=False, picks={}):  # noqa: B006
    accepted = tuple(AcceptedSetup(setup, support, True) for setup in setups)
    backends = (Backend("NEW", accepted, from_plugin=from_plugin),)
    cases = cross(entries, Survey(Environment(""), backends, picks=picks), ())
    return [case for case in cases if not case.unsupported]


@pytest.mark.parametrize("setup", ["sparse", "sinks", "int8"])
@pytest.mark.parametrize("support", ["NEVER", "UNIFORM_BATCH", "ALWAYS"])
def test_a_backend_with_one_setup_gets_every_cell_that_it_claims(entries, setup, support):
    cells = set()
    for case in cases_of_a_backend(entries["gate"], support, setup):
        last = case.scenario.steps[-1]
        fits = last.tokens in case.engine.setup.limits.capture_sizes
        fits &= case.engine.graphs != "FULL" or last.tokens == len(last.queries)
        cells.add((case.mode, last.kind, case.mode != "eager" and not fits))
    full = {"NEVER": [], "UNIFORM_BATCH": ["decode"], "ALWAYS": ["decode", "mixed"]}[support]
    graphed = [("piecewise", "decode"), ("piecewise", "mixed"), *(("full", k) for k in full)]
    due = {(*each, padded) for each in graphed for padded in (False, True)}
    assert due | {("eager", "decode", False), ("eager", "mixed", False)} <= cells


def test_the_gate_plays_all_modes_on_one_engine_and_nightly_adds_an_engine_for_each(entries):
    gate, nightly = (
        cases_of_a_backend(each, "UNIFORM_BATCH", "step5") for each in entries.values()
    )
    assert {case.engine.graphs for case in gate} == {"FULL_AND_PIECEWISE"}
    assert {case.engine.graphs for case in nightly} == {"FULL_AND_PIECEWISE", "NONE", "PIECEWISE"}
    assert {case.id for case in gate} <= {case.id for case in nightly}
    assert len({case.id for case in nightly}) == len(nightly)


@pytest.mark.parametrize(
    ("backend", "setup", "home"),
    [
        ("FLASH_ATTN", "dcp2", "llama"),
        ("FLASHMLA", "mtp", "mla"),
        ("MAMBA2", "mamba-drafts", "mamba"),
    ],
)
def test_a_survey_for_one_setup_also_asks_about_the_one_that_fills_the_grid(
    entries, backend, setup, home
):
    """Otherwise the one setup would get the forced cases, which a whole run does not give it."""
    (accepted,) = (entry.setup for entry in entries["gate"] if entry.setup.name == setup)
    assert likely_home(entries["gate"], backend, accepted).name == home


def test_a_forced_case_is_selected_by_its_scenario_and_its_mode(entries):
    cases = cases_of_a_backend(entries["gate"], "UNIFORM_BATCH", "step5")
    (chosen,), _ = select(cases, Selection(modes=("eager",), only=("decode-3",)))
    assert chosen.id == "NEW/step5/FULL_AND_PIECEWISE/decode-3@eager"


@pytest.mark.parametrize("support", ["UNIFORM_SINGLE_TOKEN_DECODE", "ALWAYS"])
def test_a_plugin_gets_the_features_that_vllm_s_own_backends_share_out(entries, support):
    setups = "llama", "lora", "eagle3", "tp2", "dp2", "sleep", "invariant"

    def running(from_plugin):
        cases = cases_of_a_backend(
            entries["gate"], support, *setups, "xqa", from_plugin=from_plugin
        )
        return {case.engine.setup.name for case in cases}

    assert running(True) == set(setups) and running(False) == {"llama"}


@pytest.mark.parametrize(("picked", "unnamed"), [("NEW", True), ("OTHER", False)])
def test_only_the_backend_that_vllm_picks_goes_unnamed(entries, picked, unnamed):
    picks = {"defaults": Picks(picked, "inductor", has_experts_kernel=True)}
    engine = cases_of_a_backend(entries["gate"], "ALWAYS", "defaults", picks=picks)[0].engine
    assert engine.unnamed == unnamed and features_of(engine.setup)["compiler"] == "inductor"
    assert engine.setup.options["kernel_config"] == {"moe_backend": "auto"}


@pytest.mark.parametrize("family", BASES.families)
def test_nightly_has_every_pair_of_features_or_the_reason_why_not(entries, family):
    """After a change of the features, `make pairs` mends this."""
    engines = {
        case.engine.id: case.engine for case in planned_cases(RUNS["nvidia-h200/nightly"]).values()
    }
    cover = read_toml(PAIRS, PairCover, 0)
    # Generated setups, and those of a scenario's `engine` table, may be newer than the baseline.
    newer = (e for e in entries["nightly"] if e.setup.name in cover.setup or "+" in e.setup.name)
    every = [*engines.values(), *(EngineSpec("", e.setup, g) for e in newer for g in e.graphs)]
    ran = set().union(*(pairs_of(each) for each in every if family_of(each.setup) == family))
    refused = cover.refused[family].keys()
    assert [p for p in every_pair() - ran if refused.isdisjoint([*p, " ".join(p)])] == []


@pytest.mark.parametrize("feature", ["lora", "drafter"])
def test_a_bug_that_needs_a_certain_step_keeps_no_feature_from_its_pairs(feature):
    setup = with_features(setup_of_model("llama"), [feature])
    assert not stopping_bug(EngineSpec("FLASH_ATTN", setup, "FULL"), ["FLASH_ATTN"])
