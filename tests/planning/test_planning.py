from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec, Setup
from cgcheck.core.step import Step
from cgcheck.core.survey import AcceptedSetup, Backend, Environment, Survey
from cgcheck.planning import machine
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.cases import backend_names, cross, running_engines, select
from cgcheck.planning.costs import peaks_key, read_costs
from cgcheck.planning.gpus import Gpu
from cgcheck.planning.host import Host
from cgcheck.planning.matrix import MatrixEntry, read_matrix
from cgcheck.planning.options import RunOptions
from cgcheck.planning.plan import make_plan
from cgcheck.planning.planned_case import cases_of
from cgcheck.planning.promised_mode import promised_mode
from cgcheck.planning.selection import Selection, Shard
from cgcheck.plugin.memory import Memory
from cgcheck.process.resources import GIB
from cgcheck.results.planned_run import planned_run
from cgcheck.scenarios.scenario import short_form
from tests.samples import engine

SURVEY = Survey(
    Environment("a GPU", "0.35.0"),
    (
        Backend("EVERYTHING", (AcceptedSetup("llama", "ALWAYS", True),)),
        Backend("DECODES", (AcceptedSetup("llama", "UNIFORM_BATCH", True),)),
        Backend("RARE", (AcceptedSetup("llama", "ALWAYS", False),), "only if it is named"),
        Backend("ELSEWHERE", reason="compute capability not supported"),
    ),
)
ROWS = assign_scenarios(
    [MatrixEntry(engine().setup, ("NONE", "PIECEWISE", "FULL_AND_PIECEWISE", "FULL"))],
    [short_form(None, [batch]) for batch in ("q1s4", "3q1s9", "q1s3_q7", "q1s8_q1", "q3")],
)
CASES = cross(ROWS, SURVEY, ())


def test_a_batch_kind_that_a_backend_does_not_claim_is_listed_as_unsupported():
    left_out = [case for case in CASES if case.unsupported]
    assert {case.engine.id for case in left_out} == {"DECODES/llama/FULL"}
    assert {case.scenario.steps[-1].kind for case in left_out} == {"mixed", "prefill"}


def test_a_backend_that_vllm_would_not_pick_runs_only_when_named():
    assert "RARE" not in {case.engine.backend for case in CASES}
    assert "RARE" in {case.engine.backend for case in cross(ROWS, SURVEY, ["RARE"])}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("decods", "Did you mean DECODES.*EVERYTHING"), ("elsewhere", "capability.*can: EVERYTHING")],
)
def test_a_backend_that_cannot_run_is_refused_with_those_that_can(name, cause):
    with pytest.raises(BadInput, match=cause):
        backend_names([name], SURVEY)


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        (Selection(modes=("eager",), engines=("FULL",)), "no case matches"),
        (Selection(("DECODES",), ("full",), only=("q1s3_q7",)), "no selected case can run"),
        (Selection(modes=("eager",), shard=Shard(0, 3)), "only 2 engines"),
    ],
)
def test_a_selection_that_would_run_nothing_is_refused(selection, cause):
    with pytest.raises(BadInput, match=cause):
        select(CASES, selection)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_shards_split_all_cases_by_engine_and_evenly(count):
    shards = [select(CASES, Selection(shard=Shard(n, count)))[0] for n in range(count)]
    assert Counter(c.id for shard in shards for c in shard) == Counter(c.id for c in CASES)
    engines = [{case.engine.id for case in shard if not case.unsupported} for shard in shards]
    assert sum(map(len, engines)) == len(set().union(*engines))
    assert max(map(len, engines)) - min(map(len, engines)) <= 1


def gpu(name, free):
    return Gpu(name, "a GPU", free * GIB, "")


def test_workers_spread_over_the_gpus_that_have_room():
    assert machine.gpu_slots((gpu("0", 13), gpu("1", 1), gpu("2", 9))) == ["0", "2", "0", "2", "0"]


def test_a_gpu_with_room_gets_more_workers_than_cores_and_emulation_does_not(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)
    monkeypatch.setattr(machine, "free_host_bytes", lambda: 128 * GIB)
    counts = [machine.engines_that_fit(gpus) for gpus in ((gpu("0", 139),), (gpu("0", 15),), ())]
    assert counts == [18, 3, 16]


def test_workers_are_counted_by_their_ranks(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)
    monkeypatch.setattr(machine, "free_host_bytes", lambda: 128 * GIB)
    assert machine.engines_that_fit((gpu("0", 139),), ranks=[2] * 30) == 9
    # Nine ranks fit, and the engines of four and of two may run at the same time.
    assert machine.engines_that_fit((gpu("0", 36),), ranks=[1] * 30 + [2, 4]) == 5
    assert machine.engines_that_fit((gpu("0", 36),), ranks=[1] * 30 + [2, 4], queued=True) == 10


def test_an_engine_s_further_ranks_take_the_next_gpus_that_have_room():
    gpus = gpu("0", 13), gpu("1", 1), gpu("2", 9)
    assert [machine.gpus_of_worker(gpus, 4 * GIB, n) for n in (0, 1)] == [["0", "2"], ["2", "0"]]


def test_a_nearly_full_gpu_gets_one_worker():
    assert machine.engines_that_fit((gpu("0", 3),)) == 1


def test_a_setup_that_vllm_cannot_configure_leaves_the_run_incomplete():
    survey = replace(SURVEY, refusals={"drafts": "no such method"})
    request = RunOptions(Selection(), (), (), False, True, False, 120)
    plan = make_plan(request, Host("", (), survey))
    assert (
        plan.cases and "drafts cannot be configured: no such method" in planned_run(plan).incomplete
    )


def test_nightly_has_every_engine_of_the_gate_and_more():
    gate, nightly = (
        {
            (row.setup.name, graphs)
            for row in read_matrix(False, profile).entries
            for graphs in row.graphs
        }
        for profile in ("gate", "nightly")
    )
    assert gate < nightly


@pytest.mark.parametrize(
    ("selection", "option"),
    [
        (Selection(modes=("eager", "full"), engines=("FULL",)), "--mode eager"),
        (Selection(modes=("full",), engines=("FULL", "PIECEWISE")), "--engine PIECEWISE"),
        (Selection(("DECODES", "EVERYTHING"), engines=("DECODES/FULL",)), "--backend EVERYTHING"),
        (Selection(engines=("FULL_AND_PIECEWISE",), only=("q1s4", "q3")), "--only q3"),
    ],
)
def test_a_filter_that_matches_nothing_is_refused_though_another_matches(selection, option):
    with pytest.raises(BadInput, match=f"^{option} matches no case"):
        select(CASES, selection)


def plan_of(survey=SURVEY, scenarios=(), **filters):
    selection = Selection(scenarios=tuple(scenario.slug for scenario in scenarios), **filters)
    return make_plan(
        RunOptions(selection, scenarios, (), False, True, False, 120), Host("", (), survey)
    )


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ("EVERYTHING/lama", "unknown setup or graph mode in --engine: 'lama'. Did you mean llama"),
        ("llama/FUL", "'FUL'. Did you mean FULL"),
        ("dp2-eagle", "the setup dp2-eagle runs only with --profile nightly"),
    ],
)
def test_an_unknown_engine_is_refused_with_the_part_that_is_wrong(engine, cause):
    with pytest.raises(BadInput, match=cause):
        plan_of(engines=(engine,))


def test_so_is_a_batch_or_a_whole_file_and_a_file_s_other_scenarios_are_named():
    decode, prefill = short_form(None, ["3q1s9"]), short_form("a prompt", ["q5"])
    decodes = {"engines": ("llama/FULL_AND_PIECEWISE",)}
    with pytest.raises(BadInput, match=r"^--batch q5 matches no case"):
        plan_of(scenarios=(decode, prefill), **decodes)
    with pytest.raises(BadInput, match=r"^--scenarios mine matches no case"):
        plan_of(scenarios=(decode, replace(prefill, file="mine")), **decodes)
    blank = planned_run(
        plan_of(scenarios=tuple(replace(s, file="mine") for s in (decode, prefill)), **decodes)
    )
    assert blank.selection.scenarios == ("3q1s9",) and "(a prompt)" in blank.not_checked[0]


def test_a_backend_that_cannot_be_loaded_leaves_a_run_incomplete_that_could_have_had_it():
    broken = Backend("BROKEN", reason="ImportError: no kernels", broken=True)
    survey = replace(SURVEY, backends=(*SURVEY.backends, broken))
    plan = plan_of(survey)
    assert plan.cases and "BROKEN should run here, and cannot be loaded: Import" in plan.incomplete
    assert not plan_of(survey, backends=("DECODES",)).incomplete
    with pytest.raises(BrokenRun, match="no kernels"):
        plan_of(survey, backends=("broken",))


def test_each_setup_of_the_gate_runs_every_mixed_and_prefill_scenario_that_fits_it():
    matrix = read_matrix(emulated=False)
    for entry in assign_scenarios(matrix.entries, matrix.scenarios):
        engines = (EngineSpec("ANY", entry.setup, graphs) for graphs in entry.graphs)
        cases = [case for each in engines for case in cases_of(each, "ALWAYS", entry.scenarios)]
        wanted = {s.name for s in entry.scenarios if s.steps[-1].kind in ("mixed", "prefill")}
        assert wanted <= {case.scenario.name for case in cases if not case.unsupported}


@pytest.mark.parametrize(
    ("graphs", "mode"),
    [("FULL_AND_PIECEWISE", "piecewise"), ("FULL_DECODE_ONLY", "eager"), ("FULL", "full")],
)
def test_such_a_case_has_the_mode_that_its_last_step_is_promised(graphs, mode):
    spec = replace(engine(graphs), setup=replace(engine().setup, has_piecewise_engine=False))
    (case,) = cases_of(spec, "ALWAYS", [short_form(None, ["q1s3_q7"])])
    assert (case.mode, case.unsupported) == (mode, None)


def test_a_model_s_own_wrapper_bounds_what_any_backend_is_promised():
    wrapped = replace(engine(), setup=replace(engine().setup, most_support="NEVER"))
    (case,) = cases_of(wrapped, "ALWAYS", [short_form(None, ["q1s9_q3"])])
    assert "AttentionCGSupport.NEVER" in case.unsupported


@pytest.mark.parametrize(
    ("graphs", "sizes", "mode"),
    [
        ("PIECEWISE", (8,), "eager"),
        ("PIECEWISE", (4, 8), "piecewise"),
        ("FULL_DECODE_ONLY", (16,), "eager"),
        ("FULL_DECODE_ONLY", (4, 16), "full"),
        ("FULL_AND_PIECEWISE", (13, 17), "eager"),
    ],
)
def test_an_idle_step_s_draft_model_gets_the_padding_and_one_token_more(graphs, sizes, mode):
    setup = Setup(limits=Limits(4, 64, 64, 256, sizes), drafts=3, drafter={"model_type": "llama"})
    idle = EngineSpec("ANY", setup, graphs), "ALWAYS", [Step(())]
    assert promised_mode(*idle, "first draft") == mode


def test_an_engine_counts_with_its_last_peak_only_on_the_scenarios_of_that_run(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(machine, "usable_cores", lambda: 64)
    monkeypatch.setattr(machine, "free_host_bytes", lambda: 256 * GIB)
    options = RunOptions(Selection(), (), (), False, False, False, 120)
    setups = (entry.setup.name for entry in read_matrix(False, "gate").entries)
    offers = tuple(AcceptedSetup(name, "ALWAYS", True) for name in setups)
    survey = Survey(Environment("a GPU", "0.35.0"), (Backend("TRITON_ATTN", offers),))
    unseen = make_plan(options, Host("", (gpu("0", 16),), survey))
    memory = Memory("")
    for name in running_engines(unseen.cases):
        memory.add(SimpleNamespace(engine=SimpleNamespace(id=name), loaded=(), gpu_bytes=GIB), 1)
    memory.save(planned_run(unseen))
    [(key, peaks)] = read_costs("gpu-bytes").items()
    assert (unseen.workers, make_plan(options, replace(unseen.host, peaks=peaks)).workers) == (5, 9)
    others = Selection(profile="nightly"), Selection(scenarios=("mine",)), Selection(model="mine")
    assert key == peaks_key("a GPU", Selection())
    assert key not in [peaks_key("a GPU", selection) for selection in others]
