"""Prompts with images, on multimodal models."""

from cgcheck.scenarios.file import scenario_of
from tests.engines import kinds, with_known_failures

SHORT = {"sizes": (16,), "length": 32}


def test_m_rope_passes_with_images_in_a_shared_prefix_and_after_a_preemption(start):
    run = start("", "FULL", setup="mrope", **SHORT)
    for scenario in ("drafts on a shared prefix", "preempted and resumed"):
        case = run(scenario)
        assert case.verdict == "pass" and {"poison", "solo"} <= set(case.checks)


def test_m_rope_keeps_the_grid_of_an_image_that_vllm_s_scheduler_finds_cached(start):
    run = start("", "NONE", setup="mrope", vllm_scheduler=True, **SHORT)
    requests = {"a": 17, "b": {"prefix": "a", "shared": 16, "context": 16}}
    assert run(scenario_of([{"b": "prompt 1"}, {"a": "decode"}], requests)).verdict == "pass"


def test_a_compiled_graph_that_reads_only_embeddings_and_m_rope_has_its_addresses_checked(start):
    run = start("", "PIECEWISE", setup="mrope", compiler="eager", **SHORT)
    assert run("q3_q4").verdict == "pass"
    read = {field.name for field in run.evidence.steps[-1].fields if field.read_by}
    assert read == {"inputs_embeds", "rope_positions"}


def test_a_fault_in_the_positions_after_an_image_shows_against_the_solo_truth_alone(start):
    run = start("decodes-forget-their-images", "FULL", setup="mrope", **SHORT)
    assert run("q1s4").verdict == "pass"  # Its prompt is too short for an image.
    assert kinds(run("q1s12")) == ["reference-mismatch"]


def test_embeddings_that_leave_their_captured_buffer_are_caught(start):
    run = start("embeddings-in-a-new-buffer", "FULL_DECODE_ONLY", setup="mm-prefix", sizes=(1,))
    assert "output-mismatch" in kinds(run("q1s3"))


def test_a_full_graph_of_triton_attn_masks_an_image_causally(start):
    run = start("", "FULL", setup="mm-prefix", **SHORT)
    assert run("q3").verdict == "pass"
    frozen, *_ = run("q8").findings
    assert frozen.kind == "frozen-launch" and "USE_MM_PREFIX" in frozen.message
    assert with_known_failures(run).verdict == "known"


def test_gemma_4_s_breakable_graphs_pass_since_vllm_has_fixed_their_masks(start):
    assert start("", "PIECEWISE", setup="gemma4", **SHORT)("q8").verdict == "pass"
