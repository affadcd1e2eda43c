"""The pure parts of a diagnosis: arguments, configs, scenarios, bugs and remedies."""

import pytest
from msgspec.structs import replace

from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.deployment import Deployment, Gap, Resolved
from cgcheck.core.finding import Finding
from cgcheck.core.ranks import Ranks
from cgcheck.core.survey import Environment
from cgcheck.core.user_model import ShrunkModel
from cgcheck.diagnose import verdict
from cgcheck.diagnose.arguments import sort_arguments
from cgcheck.diagnose.configs import fewest_ranks, with_a_rank_s_heads
from cgcheck.diagnose.connector import host_connector
from cgcheck.diagnose.models import shrink_models
from cgcheck.diagnose.remedies import describe, remedies
from cgcheck.diagnose.scenarios import fitting, of_the_gate, without_drafts
from cgcheck.diagnose.trial import Trial
from cgcheck.diagnose.verdict import lacking_flags
from cgcheck.planning.matrix import read_matrix
from cgcheck.results.run import EngineRecord
from cgcheck.session.session import Played
from tests.samples import LIMITS, MOVED, case, engine

RESOLVED = Resolved(
    *(Environment("GPU", vllm="0.35.0"), "", "FLASH_ATTN", ("TRITON_ATTN",), "FULL", "inductor"),
    *(LIMITS, "bfloat16", "fp8", True, True, 3, "", ()),
)
GPU = read_matrix(emulated=False)


def test_each_argument_is_taken_ignored_for_a_reason_or_listed():
    given = {
        **{"block_size": 32, "hf_token": "secret", "enable_dbo": True, "enable_hc_sp": True},
        **{"spec_tokens": 2, "compilation_config": {"mode": 0, "custom_ops": ["all"]}},
    }
    deployment = Deployment("m", given, frozenset({"hf_token"}))
    options, compilation, speculation, gaps = sort_arguments(
        deployment, {"VLLM_USE_V2_MODEL_RUNNER": "0"}
    )
    assert (options, compilation) == ({"block_size": 32}, {"custom_ops": ["all"]})
    assert speculation == {"num_speculative_tokens": 2}
    named = ["VLLM_USE_V2_MODEL_RUNNER=0", "--enable-dbo", "--enable-hc-sp"]
    assert [gap.flag for gap in gaps] == named


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({"runner": "pooling", "enable_prompt_embeds": True, "pipeline_parallel_size": 2}, []),
        ({"ec_transfer_config": {"ec_role": "ec_both"}}, ["--ec-transfer-config"]),
        ({"moe_backend": "marlin"}, ["--moe-backend"]),
        ({"kernel_config": {"moe_backend": "triton", "monokernel": True}}, ["--kernel-config"]),
        (
            {"compilation_config": {"compile_mm_encoder": True}},
            ["--compilation-config.compile_mm_encoder"],
        ),
        ({"runner": "generate", "kernel_config": {"moe_backend": "triton"}}, []),
        ({"moe_backend": "triton", "data_parallel_rpc_port": 1, "nnodes": 2}, []),
    ],
)
def test_a_twin_gives_no_verdict_on_a_flag_that_it_lacks(given, flags):
    assert lacking_flags(sort_arguments(Deployment("m", given, frozenset()), {}).gaps) == flags


def offloading(**extra):
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    return {"kv_transfer_config": config}


@pytest.mark.parametrize(
    ("given", "variables"),
    [
        ({"kv_transfer_config": {"kv_connector": "NixlConnector"}}, {}),
        (offloading(spec_name="TieringOffloadingSpec"), {}),
        ({"kv_offloading_size": 4, "kv_offloading_backend": "lmcache"}, {}),
        ({"kv_offloading_size": 4}, {"VLLM_USE_SIMPLE_KV_OFFLOAD": "1"}),
    ],
)
def test_a_twin_never_gets_a_connector_that_could_reach_the_deployment_s_store(given, variables):
    config, gaps = host_connector(given, variables)
    assert config is None and lacking_flags(gaps) == [f"--{next(iter(given)).replace('_', '-')}"]


def test_a_twin_s_connector_keeps_the_line_s_options_but_not_its_size():
    config, gaps = host_connector(offloading(cpu_bytes_to_use=1 << 33, eviction_policy="arc"), {})
    extra = config["kv_connector_extra_config"]
    assert (extra, gaps) == ({"cpu_bytes_to_use": 1 << 26, "eviction_policy": "arc"}, [])


@pytest.mark.parametrize(
    ("graphs", "replayed", "status"), [("FULL", ("full",), 0), ("NONE", (), 0), ("FULL", (), 3)]
)
def test_a_twin_whose_graphs_were_never_replayed_gives_no_verdict(graphs, replayed, status):
    trial = Trial()
    trial.outcomes, trial.replays = [Played(None, None, case(), "")], [replayed]
    trial.engines["twin"] = EngineRecord("twin", "ALWAYS", graphs, 0, 0)
    assert verdict.status(trial, ()) == status
    assert ("replayed no CUDA graph" in " ".join(verdict.advice(trial, (), (), (), ""))) != bool(
        replayed
    )


@pytest.mark.parametrize(
    ("stated", "kept"),
    [(Ranks(8, 4), Ranks(2, 2)), (Ranks(data=16), Ranks(data=2)), (Ranks(4, 2, 2), Ranks(2, 2))],
)
def test_many_ranks_shrink_to_two_of_each_kind(stated, kept):
    assert fewest_ranks(stated) == kept


def test_fewer_ranks_keep_each_rank_s_heads_and_their_size():
    text = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 4}
    narrow = with_a_rank_s_heads({"text_config": text | {"index_n_heads": 64}}, 8, 2)["text_config"]
    assert list(narrow.values()) == [2048, 16, 1, 64]
    assert with_a_rank_s_heads(text | {"head_dim": 256}, 8, 2)["hidden_size"] == 8192


@pytest.mark.parametrize(
    ("given", "gaps"),
    [
        ({}, ["images (it takes other media)"]),
        ({"language_model_only": True}, []),
        (
            {"language_model_only": True, "tensor_parallel_size": 4},
            ["the heads that each of 4 ranks has"],
        ),
    ],
)
def test_what_a_twin_s_model_cannot_have_weakens_its_verdict(tmp_path, given, gaps):
    shrunk = ShrunkModel({}, (), "float16", None, 1, 1, True, (), False, False, (), "ALWAYS", "")
    shrunk = replace(shrunk, lacks={"images": "it takes other media"})
    (config := tmp_path / "config.json").write_text('{"model_type": "a", "thinker_config": {}}')
    deployment = Deployment(str(config), given, frozenset())
    assert shrink_models(deployment, {}, lambda _: shrunk).gaps == list(map(Gap, gaps))


@pytest.mark.parametrize("drafts", [1, 2, 3, 7])
def test_the_gate_s_drafts_become_the_deployment_s(drafts):
    spec = replace(engine(), setup=replace(GPU.entries[0].setup, drafts=drafts))
    by_name = {each.name: each for each in fitting(spec, of_the_gate(GPU, spec.setup))}
    for name in ("drafts 3", "placeholder drafts on a new prompt"):
        assert by_name[name].drafts == drafts
    assert spec.setup.is_full_decode(by_name["drafts 3"].steps[-1])


def test_a_line_without_its_drafts_still_runs_the_scenarios_that_failed():
    padded = next(s for s in GPU.scenarios if s.name == "placeholder drafts on a new prompt")
    plain = without_drafts(padded)
    assert (plain.drafts, plain.name, len(plain.steps)) == (0, padded.name, len(padded.steps))


def test_remedies_go_from_a_lower_mode_to_eager_and_keep_the_rest_of_a_config():
    given = {"compilation_config": {"mode": 3}, "kv_cache_dtype": "fp8", "spec_tokens": 3}
    assert list(map(describe, remedies(given, RESOLVED, [MOVED], []))) == [
        '--compilation-config {"mode":3,"cudagraph_mode":"FULL_AND_PIECEWISE"}',
        '--compilation-config {"mode":3,"cudagraph_mode":"PIECEWISE"}',
        "--attention-backend TRITON_ATTN",
        "--kv-cache-dtype auto",
        "no --spec-tokens",
        '--compilation-config {"mode":3,"cudagraph_mode":"NONE"}',
        "--enforce-eager",
    ]


def test_a_bug_of_drafts_has_them_dropped_before_any_backend_is_tried():
    bugs = [bug for bug in built_in_bugs() if "placeholder drafts" in bug.title]
    given, faults = {"speculative_config": {"method": "mtp"}}, [Finding("reference-mismatch", "")]
    assert list(map(describe, remedies(given, RESOLVED, faults, bugs))) == [
        "no --speculative-config",
        "--attention-backend TRITON_ATTN",
        "--kv-cache-dtype bfloat16",
    ]


def test_no_graph_mode_is_tried_for_what_is_as_wrong_without_graphs():
    found = remedies({}, replace(RESOLVED, drafts=0), [Finding("reference-mismatch", "")], [])
    assert found == [{"attention_backend": "TRITON_ATTN"}, {"kv_cache_dtype": "bfloat16"}]
