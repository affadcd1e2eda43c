"""Other kinds of model and other ways to serve, healthy and with a planted fault."""

import pytest

from cgcheck.core.deployment import ResolveTask
from cgcheck.core.features import can_have, with_features
from cgcheck.core.finding import CHECKS
from cgcheck.core.spec import Setup
from cgcheck.process.group import ask
from cgcheck.results.engine_records import engine_record
from tests.engines import SETUPS, kinds, with_known_failures
from tests.faults.planted_faults.catalogue import EXPECTED

ROOMY = {"sizes": (4, 16), "length": 64, "seats": 8}
FAULTS = {
    "pooled-chunks-start-over": "a pair in chunks",
    "encoder-takes-padding-for-the-last-prompt": "pairs 11 beside a single text",
    "audio-lengths-in-a-new-tensor": "long audio then short",
    "decodes-write-the-cached-audio": "audio arrives among decodes",
    "tower-graphs-keep-the-image-bounds-of-their-capture": "q7_q8,q1s8_q1s9",
    "deepstack-features-in-new-buffers": "q7_q8,q1s8_q1s9",
    "second-stage-receives-into-new-buffers": "q5_q2,q1s6_q1s3",
    "embedded-prompts-end-one-token-early": "q5_q2_q3_q4,q1s6_q1s3",
    "fast-prefill-takes-its-rows-in-another-order": "q5_q2,q1s6_q3",
    "connector-loads-all-blocks-into-the-first": "q33_q5_q20,q1s34_q1s6_q1s21",
    "connector-loads-into-the-block-before": "q33_q5_q20,q1s34_q1s6_q1s21",
    "graphs-keep-the-places-of-experts-from-their-capture": "q5_q3,q1s6_q1s4,q1s7_q1s5,q1s8_q1s6",
    "padding-rows-save-their-hidden-states-before-the-first-token": "q5_q2,q1s6_q1s3",
    "transformers-graphs-make-their-own-positions": "q5_q2,q1s6_q1s3",
}
SCENARIOS = {EXPECTED[fault].engine.partition("/")[0]: own for fault, own in FAULTS.items()}
SCENARIOS |= {"reranker-compiled": "pairs wide then narrow"}
BUILDERS = {"encoder": "EncoderOnly", "whisper": "Cross", "fast-prefill-compiled": "FastPrefill"}
BUILDERS |= {"reranker-compiled": "EncoderOnly", "hidden-states": "CacheOnly"}


def started(start, setup, fault=""):
    graphs = "PIECEWISE" if SETUPS[setup].most_support == "NEVER" else "FULL_AND_PIECEWISE"
    return start(fault, SETUPS[setup].kind.resolved(graphs), setup=setup, **ROOMY)


@pytest.mark.parametrize("setup", SCENARIOS)
def test_a_healthy_engine_passes_with_every_check_that_it_can_have(start, setup):
    case = (run := started(start, setup))(SCENARIOS[setup])
    assert (case.verdict, case.findings) == ("pass", ()), case.reason
    waived = {"invariance", "reference" if SETUPS[setup].no_reference else "solo"}
    waived |= {"writes"} if SETUPS[setup].kind.attention == "encoder_only" else set()
    assert set(CHECKS) - set(case.checks) == waived
    record = engine_record("", run.evidence)
    assert any(BUILDERS.get(setup, "Triton") + "Attention" in name for name in record.builders)
    assert any("Encoder" in name for name in record.captures) == SETUPS[setup].tower
    loaded = {request for step in run.evidence.steps for request in step.loaded}
    assert loaded == ({0, 2} if SETUPS[setup].has_connector else set())


@pytest.mark.parametrize("fault", FAULTS)
def test_its_planted_fault_is_found_as_its_kind(start, fault):
    case = started(start, EXPECTED[fault].engine.partition("/")[0], fault)(FAULTS[fault])
    assert case.verdict == "fail" and EXPECTED[fault].kind in kinds(case), case.reason


@pytest.mark.parametrize(
    ("setup", "scenario", "bug"),
    [
        ("reranker", "pairs 8", "bert-token-types"),
        ("fast-prefill", "q5_q2,q1s6_q3", "fast-prefill-breakable"),
        ("tower", "q14,4q3", "qwen3-vl-deepstack"),
    ],
)
def test_a_bug_of_breakable_graphs_shows_and_its_patch_repairs_it(start, setup, scenario, bug):
    assert (run := started(start, setup))(scenario).verdict == "fail"
    assert [(met.name, met.outcome) for met in with_known_failures(run).bugs] == [(bug, "proved")]


def test_bert_gets_adapters_that_vllm_and_the_reference_both_apply(start):
    adapted = with_features(SETUPS["encoder"], ["lora"])
    changes = {"options": adapted.options, "dtype": adapted.dtype}
    case = start("", "PIECEWISE", setup="encoder", **ROOMY, **changes)("q2_q5")
    assert case.verdict == "pass" and "reference" in case.checks, case.reason


def test_a_method_without_draft_tokens_is_a_gap_of_the_twin_and_no_drafter(launcher):
    folder, fault = launcher
    fault.write_text("")
    setup = SETUPS["hidden-states"]
    model = setup.model | {"architectures": ["LlamaForCausalLM"]}
    line = Setup(model=model, speculation=setup.options["speculative_config"])
    resolved = ask(folder, ResolveTask(line, "", None, False), None)
    assert (resolved.drafts, resolved.method) == (0, "")
    assert "no draft tokens" in resolved.gaps[0].text
    assert not can_have(setup, ["eagle"]) and can_have(setup, ["tp2"])


def test_a_line_with_tower_graphs_is_not_refused_for_a_flag_that_cgcheck_adds(launcher):
    folder, fault = launcher
    fault.write_text("")
    options = {"compilation_config": {"cudagraph_mm_encoder": True}, "max_model_len": 64}
    line = Setup(model=SETUPS["tower"].model, images=True, options=options)
    assert ask(folder, ResolveTask(line, "", None, False), None).backend == "TRITON_ATTN"
