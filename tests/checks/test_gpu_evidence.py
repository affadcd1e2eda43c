"""The checks, on what real engines recorded on a GPU. `tests.record_evidence` renews it."""

import gzip
from pathlib import Path

import msgspec
import pytest

from cgcheck.checks.outputs import eager_tolerance, tolerance
from cgcheck.core.evidence import Evidence
from cgcheck.core.spec import EngineSpec
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.results.engine_records import engine_record
from cgcheck.results.verdict import decide
from cgcheck.scenarios.scenario import Scenario

FOLDER = Path(__file__).parents[1] / "evidence"


class Recording(msgspec.Struct):
    device: str
    engine: EngineSpec
    scenario: Scenario
    evidence: Evidence

    @property
    def case(self):
        return decide(PlannedCase(self.engine, self.scenario, None), self.evidence)

    @property
    def kinds(self):
        return [finding.kind for finding in self.case.findings]


def load(name):
    data = gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes())
    return msgspec.json.decode(data, type=Recording)


@pytest.mark.parametrize(
    "name",
    [
        "healthy.FLEX_ATTENTION.FULL_AND_PIECEWISE",
        "healthy.FLASHINFER.FULL_AND_PIECEWISE",
        "healthy.FLASH_ATTN.FULL",
        "healthy.FLASHMLA.FULL_AND_PIECEWISE",
        "cloned-seq-lens.TRITON_ATTN.PIECEWISE",
    ],
)
def test_a_padded_replay_that_computes_the_right_rows_passes(name):
    case = load(name).case
    assert (case.verdict, case.padded, case.findings) == ("pass", True, ())
    assert {"addresses", "writes", "poison", "bits", "eager"} <= set(case.checks)


def test_other_bits_from_another_specialization_of_a_triton_kernel_are_no_stale_read():
    recording = load("healthy.TRITON_ATTN.FULL")
    rerun = recording.evidence.steps[-1].inspection.eager_rerun
    assert rerun.worst.error > 0
    assert {change.name for change in rerun.launch_changes} == {"the variant"}
    assert recording.case.verdict == "pass" and "bits" not in recording.case.checks


def test_nan_in_padding_rows_alone_is_a_hazard():
    case = load("healthy.TRITON_MLA.FULL_AND_PIECEWISE").case
    assert case.verdict == "pass"
    assert [(finding.kind, finding.hazard) for finding in case.findings] == [("padding-leak", True)]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("padding-marker-used-as-slot", "stray-write"),
        ("cache-write-depends-on-padding", "padding-leak"),
        ("stale-scale-outside-the-metadata", "output-mismatch"),
    ],
)
def test_an_inspection_finds_what_stays_within_both_tolerances(fault, kind):
    recording = load(f"{fault}.TRITON_ATTN.FULL_AND_PIECEWISE")
    assert recording.case.error < eager_tolerance(recording.evidence.facts)
    assert (recording.case.verdict, set(recording.kinds)) == ("fail", {kind})


def test_a_tenth_under_a_graph_shows_with_an_fp8_cache_though_transformers_would_allow_it():
    recording = load("fp8-graph-off-by-a-tenth.TRITON_ATTN.FULL_AND_PIECEWISE")
    assert recording.kinds == ["output-mismatch"]
    assert recording.case.error < tolerance(recording.evidence.facts)


def test_healthy_flex_moves_tensors_that_no_graph_reads():
    recording = load("healthy.FLEX_ATTENTION.FULL_AND_PIECEWISE")
    moving = engine_record("flex", recording.evidence).moving
    assert {"logical_block_ids", "num_blocks_per_seq"} <= {name.split()[0] for name in moving}


def test_the_buffers_inside_flashinfers_wrapper_are_seen_to_be_read():
    step = load("healthy.FLASHINFER.FULL_AND_PIECEWISE").evidence.steps[-1]
    read = {field.name for field in step.fields if field.read_by}
    assert {f"decode.wrapper._paged_kv_{name}_buf" for name in ("indptr", "indices")} <= read


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("flex-fresh-buffers.FLEX_ATTENTION.FULL_AND_PIECEWISE", "block_mask.kv_indices"),
        ("cloned-seq-lens.TRITON_ATTN.FULL_AND_PIECEWISE", "seq_lens"),
    ],
)
def test_a_moved_tensor_is_named_ahead_of_the_wrong_rows_that_it_causes(name, field):
    recording = load(name)
    assert recording.kinds[0] == "moved-pointer"
    assert "output-mismatch" in recording.kinds
    assert field in {finding.field.partition(" of ")[0] for finding in recording.case.findings}


@pytest.mark.parametrize("fault", ["newest-key-dropped", "scale-off-by-a-tenth"])
def test_a_small_fault_in_every_mode_stands_out_from_bfloat16_rounding(fault):
    recording = load(f"{fault}.TRITON_ATTN.NONE")
    assert recording.kinds == ["reference-mismatch"]
    assert recording.case.error > 2 * tolerance(recording.evidence.facts)


def test_a_copy_to_the_host_in_forward_fails_the_capture():
    assert load("sync-in-forward.TRITON_ATTN.FULL").kinds == ["capture-failed"]
