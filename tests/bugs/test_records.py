"""The records in bugs/: that they are whole, and what they do and do not excuse."""

import pytest
from msgspec.structs import replace
from packaging.version import Version

from cgcheck.bugs.matcher import kinds_of
from cgcheck.bugs.patches import patched_sources
from cgcheck.bugs.records import BUGS, built_in_bugs, read_records
from cgcheck.core.evidence import (
    CachePosition,
    Choices,
    EngineFailure,
    Evidence,
    Leak,
    RowError,
    StrayWrite,
    TensorField,
)
from cgcheck.core.finding import KINDS
from cgcheck.core.step import Step, StepId
from cgcheck.results.verdict import decide
from tests.bug_table import PAGE, renewed
from tests.engines import PACKAGE, VLLM
from tests.samples import FACTS, engine, inspection, known, planned, step, view

RECORDS = known(*built_in_bugs(), vllm="0.36.0")
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
FA3 = Choices(("FA3",), head_size=128)
OFF = (RowError(0, 8, 1.3),)
NAN_LEAKS = inspection(leaks=(Leak(("unwritten memory",), RowError(0, 8, 1e9), True),))


def judged(backend, graphs, batch, seen, choices, failure=None, **setup):
    spec = engine(graphs, backend)
    case = replace(planned(batch), engine=replace(spec, setup=replace(spec.setup, **setup)))
    facts = replace(FACTS, backends={"layer 0": backend}) if seen else None
    case = decide(case, Evidence(facts, seen, failure, choices=choices), RECORDS)
    return [met.name for met in case.bugs] if case.verdict == "known" else case.verdict


def test_each_folder_has_a_record_and_a_page_of_the_same_title():
    records = read_records()
    assert set(records) == {folder for folder in BUGS.iterdir() if folder.is_dir()}
    for folder, record in records.items():
        page = (folder / "README.md").read_text()
        assert page.startswith(f"# {record.title}\n")
        assert record.effect == "a hazard" or (record.trigger and "## Workaround" in page)
        assert all(kinds_of(trigger) <= set(KINDS) for trigger in record.trigger)
        assert Version(record.first) <= Version(record.confirmed) < Version(record.fixed or "99")


def test_the_manual_s_table_is_that_of_the_records():
    assert PAGE.read_text() == renewed(PAGE.read_text()), "run `python -m tests.bug_table`"


def test_the_readme_counts_the_bugs_that_were_seen_in_the_newest_release():
    records = read_records().values()
    newest = max((record.confirmed for record in records), key=Version)
    seen = [each for each in records if each.confirmed == newest and each.effect != "a hazard"]
    headline = f"[{len(seen)} bugs](bugs/README.md) that vLLM {newest} still has, and "
    headline += f"{sum(each.graph_bug for each in seen)} of them need CUDA graphs"
    assert headline in (BUGS.parent / "README.md").read_text()


def test_a_bug_that_only_graph_steps_set_off_is_called_a_graph_bug():
    for record in read_records().values():
        if record.trigger and all(each.step and each.step.mode for each in record.trigger):
            assert record.graph_bug, record.title


def test_the_patch_of_each_open_bug_applies_alone_and_with_all_others():
    open_bugs = [b for b in built_in_bugs() if not b.fixed or Version(VLLM) < Version(b.fixed)]
    assert not [b.name for b in open_bugs if b.patch and not patched_sources(PACKAGE, [b.patch])]
    for file, text in patched_sources(PACKAGE, [b.patch for b in open_bugs if b.patch]):
        compile(text, file, "exec")


def test_dcp_s_leak_of_nan_excuses_no_wrong_decode():
    def with_(**changes):
        seen = [step(inspection=NAN_LEAKS, **changes)]
        return judged("FLASH_ATTN", "FULL", "3q1s9", seen, FA3, options=DCP)

    assert with_() == ["flash-attn-dcp-padding"]
    assert with_(against_eager=OFF) == with_(against_reference=OFF) == "fail"


def test_dcp_s_stale_schedule_excuses_no_other_table_no_stray_write_and_no_crash():
    def with_(name="scheduler_metadata", failure=None, **changes):
        field = TensorField("layer 0", name, view(), None, ("kernel",))
        idle = step(id=StepId(1, 2), step=Step(()), fields=(field,))
        seen = [idle, step(id=StepId(2, 2), **changes)]
        return judged("FLASH_ATTN", "FULL", "idle,3q1s9", seen, FA3, failure, options=DCP)

    stray = inspection(stray=StrayWrite(CachePosition("layer 0", 3), 1))
    crash = EngineFailure("crash", "step 2", "the process was killed by SIGSEGV", at=StepId(2, 2))
    assert with_() == ["flash-attn-dcp-schedule"]
    others = with_("block_table"), with_(inspection=stray), with_(failure=crash)
    assert {*others, with_(against_reference=OFF)} == {"fail"}


@pytest.mark.parametrize(
    ("batch", "choices", "named"),
    [
        ("2q1", Choices(("FA3",), head_size=64), ["flash-attn-heads-of-64"]),
        ("2q1", Choices(("FA4",), head_size=64), "fail"),
        ("2q1", Choices(("FA3",), head_size=128), "fail"),
        ("q9", Choices(("FA3",), head_size=64), "fail"),
        ("q1s9", Choices(("FA3",), head_size=64, window=9), ["flash-attn-window"]),
        ("q1s9", Choices(("FA3",), head_size=64, window=8), "fail"),
    ],
)
def test_a_bug_is_named_only_with_its_kernel_its_model_and_its_step(batch, choices, named):
    assert judged("FLASH_ATTN", "FULL", batch, [step(batch, against_eager=OFF)], choices) == named


@pytest.mark.parametrize(
    ("beside", "cause", "named"),
    [
        ("FLASH_ATTN", "query and key must have the same dtype", ["flash-attn-dcp-fp8"]),
        ("FLASH_ATTN", "some other exception", "fail"),
        ("TRITON_ATTN", "query and key must have the same dtype", "fail"),
    ],
)
def test_a_hybrid_s_failure_may_be_a_bug_of_its_attention_layers(beside, cause, named):
    seen = [], Choices(("FA3",), (beside,)), EngineFailure("crash", "warming up", cause)
    setup = {"recurrent": "MAMBA2", "options": DCP | {"kv_cache_dtype": "fp8"}}
    assert judged("MAMBA2", "PIECEWISE", "q3", *seen, **setup) == named


@pytest.mark.parametrize(("batch", "named"), [("9q1s9", ["pcp-decode-graphs"]), ("q1s9", "fail")])
def test_a_bug_of_the_runner_is_named_on_any_backend(batch, named):
    seen, options = (
        [step(batch, dispatched="eager", replayed=())],
        {"prefill_context_parallel_size": 2},
    )
    assert judged("ANY", "FULL_DECODE_ONLY", batch, seen, Choices(), options=options) == named
